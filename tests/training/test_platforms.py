"""Lowers the papers' full-size training steps for accelerators, without needing one."""

import functools

import jax
import pytest

from tests import tiny
from vgmt_jax.data.feature_store import FeatureSpec
from vgmt_jax.experiment.config import load_config, parse_experiment
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.spec import ModelSpec
from vgmt_jax.tasks.base import TrainingInputs
from vgmt_jax.training.data_parallel import DataParallel
from vgmt_jax.training.step import ComputeConfig, create_train_state, train_step
from vgmt_jax.training.updates import build_update

FEATURES = FeatureSpec("detector", 1536, 36, labels=tuple(map(str, range(601))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "name"), [("vtlm", "pretrain"), ("vtlm", "finetune"), ("imagit", "translation")]
)
def test_train_step_at_paper_size_lowers_for_tpu_and_cuda_in_bfloat16(config, name):
    experiment = parse_experiment(load_config(f"{config}:paper"))
    stage = experiment.stages[name]
    options = experiment.options.get(stage.architecture, {})
    languages = ("de", "en", "img")
    model = build_model(
        ModelSpec(stage.architecture, experiment.model, 50_000, languages, FEATURES, options)
    )
    specs = experiment.build_task(name).build_update_specs(TrainingInputs(model, None, None, None))
    updates = [build_update(spec, 1000, 100) for spec in specs]
    state = jax.eval_shape(
        functools.partial(create_train_state, updates=updates, seed=0), model.get_variable_shapes()
    )
    batch = tiny.make_batch(64, joined=name == "pretrain", length=32)
    regions = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((64, 36, *x.shape[2:]), x.dtype), batch.regions
    )
    regions = regions._replace(features=jax.ShapeDtypeStruct((64, 36, 1536), "float16"))
    step = DataParallel().jit(
        functools.partial(train_step, updates, stage.dropout, ComputeConfig("bfloat16"))
    )
    exported = jax.export.export(step, platforms=["tpu", "cuda"])(
        state, batch._replace(regions=regions)
    )
    program = exported.mlir_module()
    assert "x512xbf16>, tensor<512x2048xbf16>" in program
    assert "all_reduce" in program
    assert "callback" not in program
