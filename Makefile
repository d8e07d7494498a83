PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes. Without cached bytecode, each takes three times as long to import torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-cluster rehearse rehearse-gpu lint

demo: .venv/.installed
	$(BIN)/python -m dist_msml.train

test: .venv/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile --ignore tests/cluster

test-cluster: .venv/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile tests/cluster

# Every benchmark, on so little work that its times mean nothing.
rehearse: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks --rehearse --out runs/rehearsal

# The same for --gpu-check. FAKE_CUDA is a folder with a stand-in for CUDA: see .ci/fake_gpu.py.
rehearse-gpu: .venv/.installed
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks --gpu-check --rehearse --out runs/gpu-rehearsal \
		$(if $(FAKE_CUDA),--launcher "$(BIN)/python .ci/fake_gpu.py $(FAKE_CUDA)")

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.installed: setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile -e '.[dev]'
	touch $@
