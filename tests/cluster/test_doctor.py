import os
import sys

import pytest
import torch

from dist_msml import doctor
from msml_kernels import selfcheck
from tests.cluster.jobs import Job
from tests.support import run_command


def run_doctor(skew=1.0):
    project = selfcheck.stiefel_project
    cases = selfcheck._cases

    def skewed(weight, grad, backend):
        return project(weight, grad, backend=backend) * (1 if backend == "reference" else skew)

    selfcheck.stiefel_project = skewed
    selfcheck._cases = lambda *_: cases(2, 4)
    os.environ.pop("TRITON_INTERPRET", None)
    doctor.main(["--device", "cpu"])
    raise SystemExit


def run_doctor_on_a_wrong_kernel():
    run_doctor(skew=1.01)


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_reports_versions_ranks_and_kernels(tmp_path, ranks):
    job = Job(tmp_path / "run", ranks=ranks, faults=dict.fromkeys(range(ranks), run_doctor)).succeed()
    report = "".join(log.with_suffix(".out").read_text() for log in job.logs)
    assert report.count(f"torch {torch.__version__.split('+')[0]}") == 1
    assert f"gloo, all-reduce over {ranks} rank(s): ok" in report
    assert report.count("precision=auto is") == ranks
    assert all(kernel in report for kernel in ("adapt_head", "stiefel_project", "polar"))
    assert report.endswith("All checks passed.\n")


def test_a_wrong_kernel_fails_it(tmp_path):
    job = Job(tmp_path / "run", faults={0: run_doctor_on_a_wrong_kernel})
    assert job.wait() == [1]
    failed = [line for line in job.logs[0].with_suffix(".out").read_text().splitlines() if "FAILED" in line]
    assert failed and all("stiefel_project" in line for line in failed)
    assert f"{len(failed)} check(s) failed" in job.output


def test_it_passes_at_full_size_without_the_interpreter():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    done = run_command([sys.executable, "-m", "dist_msml.doctor", "--device", "cpu"], env=environment)
    assert done.stdout.endswith("All checks passed.\n")
