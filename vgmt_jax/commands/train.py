"""Run an experiment, or resume it.

Any setting can be changed with --config.<key>=<value>; --print_config lists them.

  vgmt train --config=vtlm
  vgmt train --config=vtlm:paper --workdir=runs/a \\
      --config.data.dir=multi30k --config.data.features=features
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from vgmt_jax.commands.flags import add_distributed_flags, parse_path
from vgmt_jax.errors import UserError

_PREFIX = "--config."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="a name or a file, then any :variant")
    parser.add_argument("--workdir", type=parse_path, help="default: runs/<the config's name>")
    parser.add_argument("--print_config", action="store_true", help="list the settings and exit")
    add_distributed_flags(parser)


def run(flags: argparse.Namespace) -> None:
    from vgmt_jax.experiment.config import (
        get_run_name,
        list_settings,
        load_config,
        parse_experiment,
    )

    config = load_config(flags.config, parse_overrides(flags.overrides))
    if flags.print_config:
        parse_experiment(config)
        for key, value in list_settings(config).items():
            text = ",".join(map(str, value)) if isinstance(value, tuple | list) else value
            print(f"{_PREFIX}{key}={text}")
        return

    from vgmt_jax.experiment.run import train
    from vgmt_jax.metrics.formatting import format_scores

    workdir = flags.workdir or Path("runs", get_run_name(flags.config))
    for name, scores in train(config, workdir).items():
        print(f"{name}: {format_scores(scores)}")


def parse_overrides(arguments: Sequence[str]) -> dict[str, str]:
    """Maps the key of each `--config.<key>=<value>` or `--config.<key> <value>` to its value."""
    overrides, remaining = {}, iter(arguments)
    for argument in remaining:
        if not argument.startswith(_PREFIX):
            raise UserError(f"{argument}: unknown flag; give a setting as {_PREFIX}<key>=<value>")
        key, separator, text = argument.removeprefix(_PREFIX).partition("=")
        value = text if separator else next(remaining, None)
        if value is None:
            raise UserError(f"{argument}: needs a value")
        overrides[key] = value
    return overrides
