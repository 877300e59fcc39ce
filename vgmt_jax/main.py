"""The `vgmt` program. Commands import what they need only once they run, so help is fast."""

import argparse
import importlib
import io
import keyword
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from typing import cast

import tqdm

from vgmt_jax import __version__, output_safety, runtime, storage
from vgmt_jax.commands.flags import get_input_paths, initialize_distributed
from vgmt_jax.errors import UserError
from vgmt_jax.registry import load_plugin

COMMANDS = (
    "train",
    "extract",
    "convert",
    "fetch",
    "translate_corpus",
    "translate",
    "evaluate",
    "score",
    "analyze",
    "report",
    "export",
    "import",
)
_BROKEN_PIPE_STATUS = 141  # 128 + SIGPIPE, a signal that Windows does not define
_COMMANDS_WITHOUT_JAX = ("extract", "convert", "fetch", "score")


def build_parser() -> argparse.ArgumentParser:
    """Returns the parser of all commands."""
    parser = argparse.ArgumentParser(
        prog="vgmt",
        description="Visually grounded machine translation.",
        allow_abbrev=False,
        suggest_on_error=True,
    )
    parser.add_argument("--version", action="version", version=f"vgmt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name in COMMANDS:
        module_name = f"{name}_" if keyword.iskeyword(name) else name
        module = importlib.import_module(f"vgmt_jax.commands.{module_name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            name,
            help=description.splitlines()[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            suggest_on_error=True,
        )
        module.add_flags(command)
        command.add_argument(
            "--plugin",
            action="append",
            default=[],
            help="a Python file or module that registers your own classes; repeatable",
        )
        command.set_defaults(run=module.run)
    return parser


def parse_args(argv: list[str]) -> argparse.Namespace:
    """Parses a command line. With no command, the flags are those of `train`."""
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version"):
        argv = ["train", *argv]
    parser = build_parser()
    flags, unknown = parser.parse_known_args(argv)
    if unknown and flags.command != "train":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    flags.overrides = unknown
    return flags


def _run_command(flags: argparse.Namespace) -> None:
    if flags.command == "translate" and flags.images:  # an extractor may need the GPU's memory too
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "coordinator" in flags:
        initialize_distributed(flags)  # before a plugin can use a device
    for plugin in flags.plugin:
        load_plugin(plugin)
    # Only process 0 writes the cache. With one on each host, it alone would skip compiling, and
    # the other processes would wait for its autotuning.
    if flags.command not in _COMMANDS_WITHOUT_JAX and not getattr(flags, "coordinator", None):
        runtime.enable_compilation_cache()
    output = getattr(flags, "output", None)
    # Without --overwrite, a command only adds to an output directory.
    if output is not None and (getattr(flags, "overwrite", False) or not output.is_dir()):
        output_safety.check_output_is_not_input(output, *get_input_paths(flags))
    try:
        flags.run(flags)
    except UserError, BrokenPipeError:
        raise
    except Exception as error:
        cause = storage.find_os_error(error)
        if cause is None or getattr(error, "filename", None):
            raise
        destination = cause.filename or output or getattr(flags, "workdir", None)
        message = f"{destination}: {cause.strerror}" if destination else str(cause)
        raise UserError(message) from None


def _filter_absl_record(record: logging.LogRecord) -> bool:
    """Orbax's writer threads log a traceback for an error that they also raise to the caller."""
    message = str(record.msg)
    return "_SignalingThread.run()" not in message and "in background save thread" not in message


def _report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    """After a failed checkpoint read or write, TensorStore's callbacks outlive Orbax's loop."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _configure_logging() -> None:
    """Prints our own log to standard error, and silences the libraries'."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA reads it too, and must show its errors
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it computes nothing, but would log this
    logging.getLogger("absl").setLevel(logging.ERROR)
    logging.getLogger("absl").addFilter(_filter_absl_record)
    logger = logging.getLogger("vgmt_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", "Image size")  # Pillow's; features/images.py has a limit
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")  # as standard error
    # tqdm's own lock is a semaphore, which Python reports as leaked when a signal ends the run.
    tqdm.tqdm.set_lock(threading.RLock())
    sys.unraisablehook = _report_unraisable


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, and returns its exit status: 2 for invalid input."""
    flags = parse_args(list(sys.argv[1:] if argv is None else argv))
    _configure_logging()
    runtime.configure_allocator()
    runtime.configure_gc()
    try:
        _run_command(flags)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would flush again
        return _BROKEN_PIPE_STATUS
    except (UserError, OSError) as error:
        print(f"vgmt: {error}", file=sys.stderr, flush=True)
        if getattr(flags, "coordinator", None):
            os._exit(2)  # an orderly exit would wait for the other hosts, and they for this one
        return 2
    except KeyboardInterrupt:
        print("vgmt: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
