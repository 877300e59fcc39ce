"""Checks and benchmarks vgmt_jax on one NVIDIA GPU, within ten minutes.

python -m tools.check_gpu --data=multi30k --output=gpu-results

All processes compile side by side, and are then timed one at a time. A flag such as
--config.model.layers=2 applies to every model.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.benchmark import comparison
from tools.benchmark.context import BenchmarkContext
from tools.benchmark.stages import SIZES, STAGES, write_random_store
from tools.gpu_checks.correctness import check_demo, check_gradients
from tools.gpu_checks.session import Session
from tools.gpu_checks.training import prepare_training
from tools.gpu_checks.translation import prepare_translation
from vgmt_jax.commands.train import parse_overrides

_PARTS = ("gradients", "demo", "train", "translate")
_PREPARATION_FRACTION = 0.68  # of the timeout; the rest is for timing
_TURN_FRACTION = 0.08  # of the timeout, so that one stuck process leaves time for the others


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all flags but the config's."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the Multi30k directory")
    parser.add_argument("--output", type=Path, required=True, help="gets results.md and logs")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--timeout", type=float, default=570, help="seconds for the whole run")
    parser.add_argument("--turns", type=int, default=3, help="the number of timed rounds")
    parser.add_argument("--steps", type=int, default=150, help="training steps in a round")
    parser.add_argument("--sentences", type=int, default=4096, help="translations in a round")
    parser.add_argument("--precision", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--skip_compiled", action="store_true", help="omits torch.compile")
    parser.add_argument(
        "--platform", choices=("cuda", "cpu"), default="cuda", help="cpu: a dry run"
    )
    return parser


def run_parts(session: Session, parts: Sequence[str]) -> None:
    """Runs the checks and all compilation at once, and then each timing alone."""
    context = session.context
    jobs: list[tuple[Callable[..., Callable[[], None] | None], tuple]] = []
    if "gradients" in parts:
        jobs.append((check_gradients, ()))
    if "demo" in parts:
        jobs.append((check_demo, ()))
    if "train" in parts:
        version = comparison.copy_current_version(context)
        for stage in context.list_stages():  # the stages share these files
            write_random_store(context.scratch, stage.size)
            flags = comparison.prepare_train_flags(context, version, stage)
            jobs.append((prepare_training, (stage, version, flags)))
    if "translate" in parts:
        jobs += [(prepare_translation, (size,)) for size in context.sizes]

    with ThreadPoolExecutor(len(jobs)) as executor:
        futures = [executor.submit(function, session, *arguments) for function, arguments in jobs]
    for future in futures:
        if error := future.exception():  # it must not cost the other parts their results
            session.write_row({"Check": "tools.check_gpu", "Result": repr(error)}, has_failed=True)
        elif time_implementations := future.result():
            time_implementations()


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if a check or a measurement of vgmt_jax failed. A baseline may fail."""
    flags, config_flags = build_parser().parse_known_args(argv)
    start_time = time.monotonic()
    flags.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as workers:
        context = BenchmarkContext(
            data=flags.data.absolute(),
            scratch=Path(scratch),
            round_count=flags.turns,
            precision=flags.precision,
            stages=flags.stages,
            sizes=flags.sizes,
            overrides=parse_overrides(config_flags),
            skip_compiled=flags.skip_compiled,
        )
        session = Session(
            context=context,
            output_directory=flags.output,
            platform=flags.platform,
            window_steps=flags.steps,
            sentence_count=flags.sentences,
            ready_deadline=start_time + _PREPARATION_FRACTION * flags.timeout,
            final_deadline=start_time + flags.timeout,
            turn_timeout=_TURN_FRACTION * flags.timeout,
            workers=workers,
        )
        run_parts(session, flags.parts)
    return int(session.has_failed)


if __name__ == "__main__":
    sys.exit(main())
