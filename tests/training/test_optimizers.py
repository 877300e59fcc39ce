import jax
import numpy as np
import optax
import pytest

from tests import tiny
from vgmt_jax.training.optimizers import OptimizerSettings, make_optimizer, make_schedule


def test_muon_on_stacked_kernels_equals_optax_muon_on_each_kernel():
    rng = np.random.default_rng(0)
    shapes = {"a": (4, 8), "b": (8, 4), "c": (4, 8)}
    initial_params = {
        name: {"kernel": rng.normal(size=shape), "bias": rng.normal(size=3)}
        for name, shape in shapes.items()
    }
    settings = OptimizerSettings(0.01, 0.01, weight_decay=0.1, beta2=0.999, schedule="constant")

    def train_kernels(optimizer):
        params, state = initial_params, optimizer.init(initial_params)
        for _ in range(3):
            updates, state = jax.jit(optimizer.update)(jax.tree.map(np.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        return [params[name]["kernel"] for name in shapes]

    expected = train_kernels(optax.contrib.muon(0.01, weight_decay=0.1, nesterov=True))
    tiny.assert_close(train_kernels(make_optimizer(settings, 100, 10)), expected)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linear", [0.1, 1, 61 / 91, 1 / 91]),
        ("constant", [0.1, 1, 1, 1]),
        ("inverse_sqrt", [0.1, 1, 0.5, 0.1**0.5]),
        ("halving", [0.1, 1, 0.5, 0.125]),
    ],
)
def test_make_schedule_warms_up_and_decays(name, expected):
    settings = OptimizerSettings(schedule=name, warmup_steps=10, halving_epochs=3)
    schedule = make_schedule(settings, num_steps=100, steps_per_epoch=10)
    tiny.assert_close([schedule(count) for count in (0, 9, 39, 99)], expected)


@pytest.mark.parametrize("name", ["linear", "constant", "inverse_sqrt", "halving"])
@pytest.mark.parametrize(("num_steps", "warmup_steps"), [(1, 0), (100, 60), (20_000, 4000)])
def test_make_schedule_equals_the_closed_form_at_every_step(name, num_steps, warmup_steps):
    settings = OptimizerSettings(schedule=name, warmup_steps=warmup_steps, halving_epochs=1)
    counts = np.arange(num_steps)
    steps, warmup = counts + 1, max(1, warmup_steps)
    if name == "linear":
        warmup = min(warmup, max(1, num_steps // 4))
        decay = (num_steps + 1 - steps) / (num_steps + 1 - warmup)
    else:
        decays = {"inverse_sqrt": np.sqrt(warmup / steps), "halving": 0.5 ** (counts // 41)}
        decay = decays.get(name, 1)
    actual = jax.jit(make_schedule(settings, num_steps, steps_per_epoch=41))(counts)
    np.testing.assert_allclose(actual, np.minimum(steps / warmup, decay), rtol=0, atol=2e-7)
