PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes. Without cached bytecode, each takes three times as long to import torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cluster lint

demo: .venv/.installed
	$(BIN)/python -m dist_msml.train

test: .venv/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile --ignore tests/cluster

test-cluster: .venv/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/cluster

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -e '.[dev]'
	touch $@
