import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests import tiny
from vgmt_jax.models.noise import DropoutRates, dropout


def test_dropout_has_configured_rate_and_preserves_mean():
    rng = dataclasses.replace(tiny.make_rng(64), rates=DropoutRates(hidden=0.3))
    dropped = np.asarray(dropout(np.ones((64, 32, 128)), rng, ("layer",)))
    assert (dropped == 0).mean() == pytest.approx(0.3, abs=0.005)
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_uniform_is_uncorrelated_across_sequences_streams_steps_and_elements():
    shape = (2, 50_000)
    first = tiny.make_rng(2).uniform("a", shape)
    streams = [
        *first,
        np.roll(first[0], 1),
        tiny.make_rng(2).uniform("b", shape)[0],
        tiny.make_rng(2, step=1).uniform("a", shape)[0],
    ]
    np.testing.assert_allclose(np.corrcoef(streams), np.eye(5), atol=0.02)


def test_normal_has_standard_moments():
    values = np.asarray(tiny.make_rng(100).normal("z", (100, 1000)))
    np.testing.assert_allclose(
        [values.mean(), values.std(), (values**4).mean()], [0, 1, 3], atol=0.06
    )


def draw_dropout(module, x, rng):
    return dropout(x, rng, module.path)


def draw_normal(module, x, rng):
    return x * rng.normal("z", x.shape)


class DrawTwice(nn.Module):
    draw: object

    def __call__(self, x, rng):
        return [self.draw(self, x, rng), self.draw(self, x, rng)]


class DrawSixTimes(nn.Module):
    draw: object
    rematerialize: bool = False

    @nn.compact
    def __call__(self, x, rng):
        child_type = nn.remat(DrawTwice) if self.rematerialize else DrawTwice
        first, second = child_type(self.draw, name="first"), child_type(self.draw, name="second")
        return jax.numpy.stack([*first(x, rng), *first(x, rng), *second(x, rng)])


ONES = np.ones((4, 4000), np.float32)


def make_dropout_rng():
    return dataclasses.replace(tiny.make_rng(4), rates=DropoutRates(hidden=0.5))


@pytest.mark.parametrize("draw", [draw_dropout, draw_normal])
def test_training_rng_repeated_draws_are_independent_and_reproducible(draw):
    rng = make_dropout_rng()
    draws = DrawSixTimes(draw).apply({}, ONES, rng)
    np.testing.assert_allclose(np.corrcoef(draws.reshape(6, -1)), np.eye(6), atol=0.04)
    np.testing.assert_array_equal(DrawSixTimes(draw).apply({}, ONES, rng), draws)


def test_dropout_first_mask_depends_only_on_path():
    rng = make_dropout_rng()
    draws = DrawSixTimes(draw_dropout).apply({}, ONES, rng)
    np.testing.assert_array_equal(draws[0], dropout(ONES, rng, ("first",)))
    np.testing.assert_array_equal(draws[4], dropout(ONES, rng, ("second",)))


@pytest.mark.parametrize("draw", [draw_dropout, draw_normal])
def test_training_rng_draws_survive_rematerialization_and_microbatching(draw):
    rng = make_dropout_rng()
    expected = DrawSixTimes(draw).apply({}, ONES, rng).sum(axis=0)
    compute_grads = jax.grad(lambda x, rng: DrawSixTimes(draw, True).apply({}, x, rng).sum())
    microbatches = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), (ONES, rng))
    grads = jax.lax.map(lambda microbatch: compute_grads(*microbatch), microbatches)
    tiny.assert_close(grads.reshape(ONES.shape), expected)
