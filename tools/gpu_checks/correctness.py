"""Checks the device's gradients against the CPU's, and runs, stops and resumes the demo."""

import json
import os
from typing import Any

from tools.gpu_checks.session import Failure, Session

_GRADIENT_TESTS = "tests/training/test_accelerator.py"
_CORES_PER_TEST_PROCESS = 5
_STOP_STEP = 20


def check_gradients(session: Session) -> None:
    """Writes the outcome of each gradient test. They are skipped on a CPU."""
    outcomes = session.run_worker("gradients", _run_gradient_tests, jax_on_device=True)
    if isinstance(outcomes, Failure) or not outcomes:
        outcomes = {"all": str(outcomes or Failure("no test ran"))}
    for case, outcome in outcomes.items():
        row = {"Check": f"Gradients equal the CPU's: {case}", "Result": outcome}
        session.write_row(row, has_failed=outcome != "passed" and session.platform != "cpu")
        session.has_failed |= outcome.startswith("failed")


def check_demo(session: Session) -> None:
    """Stops the demo's stages early, and resumes it to its scores in a second process."""
    workdir = session.context.scratch / "demo"
    arguments = ["train", "--config=vtlm", f"--workdir={workdir}"]
    arguments += [f"--config.{key}={value}" for key, value in session.context.overrides.items()]
    stop_flags = [f"--config.train.max_steps={_STOP_STEP}", "--config.train.score_tests=false"]
    result = session.run_worker("demo", _run_vgmt, [*arguments, *stop_flags], jax_on_device=True)
    row = {"Check": f"The demo trains to step {_STOP_STEP}", "Result": str(result or "passed")}
    session.write_row(row, has_failed=bool(result))

    result = result or session.run_worker("resume", _run_vgmt, arguments, jax_on_device=True)
    if not result:
        log = (session.output_directory / "logs/resume.log").read_text()
        scores = json.loads((workdir / "results.json").read_bytes())
        result = f"passed, with test BLEU {scores['test']['bleu']:.1f}"
        if f"resumes at step {_STOP_STEP}" not in log:
            result = Failure(f"it did not resume at step {_STOP_STEP}")
    row = {"Check": "The demo resumes and finishes", "Result": str(result)}
    session.write_row(row, has_failed=isinstance(result, Failure))


def _run_gradient_tests() -> dict[str, str]:
    import pytest

    outcomes = {}

    def record_report(report: Any) -> None:
        if report.when == "call" or not report.passed:
            outcomes[report.nodeid.rpartition("[")[2].removesuffix("]")] = report.outcome

    class Recorder:
        pytest_runtest_logreport = staticmethod(record_report)

    process_count = os.process_cpu_count() // _CORES_PER_TEST_PROCESS
    flags = [f"--numprocesses={process_count}", "-m", "not slow", "-p", "no:cacheprovider"]
    pytest.main([_GRADIENT_TESTS, *flags], [Recorder()])
    return outcomes


def _run_vgmt(arguments: list[str]) -> None:
    from vgmt_jax.main import main

    if status := main(arguments):
        raise SystemExit(status)
