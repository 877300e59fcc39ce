"""The worker process of `test_h100`. It must load the CUDA plugin before it imports JAX."""

import contextlib

from tools.benchmark import adapters, h100
from tools.benchmark.hlo_cost import count_cost, sum_costs


class StageCompiledError(Exception):
    """Ends `vgmt train` before its first step."""


def compile_all(architectures, corpus, directory):
    """Returns each program's cost, by `(architecture, "train" or "search")`."""
    device, costs = h100.load_h100(), {}

    def compile_stage(_original, **keywords):
        programs = adapters.CURRENT.get_step_programs(device, **keywords)
        lowered = programs.lower_step(programs.step_groups[0][0])
        costs[name, "train"] = sum_costs([count_cost(each.compile().as_text()) for each in lowered])
        model = keywords["updates"][-1].objective.model
        if model.translates:
            batch = keywords["train_batches"].sampler.get_batch(0, keywords["train_batches"].store)
            costs[name, "search"] = compile_search(device, model, keywords["variables"], batch)
        raise StageCompiledError

    adapters.skip_initialization(adapters.CURRENT)
    adapters.wrap_function(adapters.CURRENT.train_stage, compile_stage)
    adapters.wrap_function(adapters.CURRENT.check_captioner, lambda *_: None)
    for name in architectures:
        with contextlib.suppress(StageCompiledError):
            start_training(name, corpus, directory / name)
    return costs


def start_training(architecture, corpus, workdir):
    from tests import tiny

    config, stage, flags = "transformer", "translation", []
    if architecture == "masked_lm":
        config, stage = "vtlm", "pretrain"
    if architecture == "imagit":
        config, flags = (
            "imagit",
            [*tiny.IMAGIT_FLAGS, "translation.generator_optimizer.muon_rate=0"],
        )
    if architecture != "nmt":  # Muon is slow to compile, and the same for all
        flags.append(f"{stage}.optimizer.muon_rate=0")
    flags += [f"stages={stage}", f"{stage}.init=", f"{stage}.architecture={architecture}"]
    tiny.run_train(config, corpus, workdir, *flags, "train.precision=bfloat16")


def compile_search(device, model, variables, batch):
    import jax
    import numpy as np

    from vgmt_jax.decoding import search
    from vgmt_jax.settings import SearchSettings

    sharding = jax.sharding.SingleDeviceSharding(device)
    # A search takes a power of two as its length, and at least as many sentences as it has slots.
    source = jax.tree.map(lambda array: np.resize(array, (512, 32)), batch.source)
    regions = jax.tree.map(lambda array: np.resize(array, (512, *array.shape[1:])), batch.regions)
    batch = batch._replace(
        source=source, target=None, regions=regions if model.sees_pictures else None
    )
    arguments = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding),
        ([variables], batch),
    )
    lowered = search._search_batch.lower(search.Search((model,), SearchSettings(), 0), *arguments)
    return count_cost(lowered.compile().as_text())
