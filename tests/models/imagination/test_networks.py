import jax
import numpy as np
import pytest
from scipy.special import softmax

from tests import tiny
from vgmt_jax.errors import UserError
from vgmt_jax.models.aggregation import Aggregation
from vgmt_jax.models.imagination.batch_norm import BatchNorm
from vgmt_jax.models.imagination.whitening import fit_whitening
from vgmt_jax.models.transformer import States

RNG = np.random.default_rng(0)
SEGMENTS = np.array([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])


def test_batch_norm_uses_unpadded_examples_of_all_devices():
    x, example_mask = RNG.normal(3, 2, (8, 2, 2, 5)).astype(np.float32), np.arange(8) < 5
    variables = BatchNorm().init(jax.random.key(0), x, None)

    def apply_module(variables, inputs):
        y, state = BatchNorm().apply(variables, *inputs, mutable=["batch_stats"])
        return jax.lax.all_gather(y, "batch", tiled=True), state["batch_stats"]

    y, statistics = tiny.jit_on_devices(apply_module, 4)(variables, (x, example_mask))
    mean, variance = x[example_mask].mean(axis=(0, 1, 2)), x[example_mask].var(axis=(0, 1, 2))
    tiny.assert_close(y[example_mask], (x[example_mask] - mean) / np.sqrt(variance + 1e-5))
    tiny.assert_close(statistics, {"mean": 0.1 * mean, "var": 0.9 + 0.1 * variance})


def test_attend_to_text_ignores_padding():
    model, variables = tiny.build_tiny_model("imagit")
    f0, text = RNG.normal(size=(3, 2, 2, 4)), States(RNG.normal(size=(3, 4, 16)), SEGMENTS)
    generator, weights = model.bind(variables).generator.unbind()
    actual = generator.apply(weights, f0, text, method="attend_to_text")
    for index, length in enumerate(SEGMENTS.sum(axis=1)):
        projected = text.vectors[index, :length] @ weights["params"]["word_projection"]["kernel"]
        tiny.assert_close(actual[index], softmax(f0[index] @ projected.T, axis=-1) @ projected)


def test_aggregation_attends_only_to_text_tokens():
    model, variables = tiny.build_tiny_model("multimodal_attention")

    def apply_module(text, visual):
        weights = {"params": variables["params"]["aggregation"]}
        inputs = States(text, SEGMENTS), States(visual, np.ones((3, 2), int))
        return Aggregation(model.spec.transformer).apply(weights, *inputs, None).vectors

    text, visual = RNG.normal(size=(3, 4, 16)), RNG.normal(size=(3, 2, 12))
    tiny.assert_close(apply_module(text, visual)[:, 2:], apply_module(text, -visual)[:, 2:])
    tiny.assert_close(
        apply_module(text, visual)[:, :2], apply_module(text * SEGMENTS[..., None], visual)[:, :2]
    )
    assert not np.allclose(apply_module(text, visual)[:, :2], apply_module(-text, visual)[:, :2])


def test_fit_whitening_gives_zero_mean_and_identity_covariance():
    features = RNG.normal(size=(500, 8)) @ RNG.normal(size=(8, 8)) + 5
    fitted = fit_whitening(features, 5)
    whitened = (features - fitted["mean"]) @ fitted["projection"]
    tiny.assert_close(
        [whitened.mean(axis=0), whitened.T @ whitened / 500], [np.zeros(5), np.eye(5)], 1e-4
    )


@pytest.mark.parametrize(
    ("options", "num_tokens"), [({"grid": 3}, 36), ({"grid": 4, "up_blocks": 4, "pool": 16}, 64)]
)
def test_imagine_supports_default_and_paper_grid_sizes(options, num_tokens):
    model, variables = tiny.build_tiny_model("imagit", **options)
    imagined = jax.eval_shape(
        lambda: model.bind(variables).imagine(tiny.make_batch(2).source, None)
    )
    assert imagined.tokens.shape == (2, num_tokens, 6)


def test_batch_norm_ignores_microbatch_of_padding():
    x = RNG.normal(3, 2, (2, 5)).astype(np.float32)
    variables = BatchNorm().init(jax.random.key(0), x, None)

    def compute_loss(x, example_mask):
        y, state = BatchNorm().apply(variables, x, example_mask, mutable=["batch_stats"])
        return (y * example_mask[:, None]).sum(), state["batch_stats"]

    compute_grads = jax.value_and_grad(compute_loss, has_aux=True)
    apply_module = tiny.jit_on_devices(lambda _, inputs: compute_grads(*inputs))
    (loss, statistics), grads = apply_module((), (x, np.zeros(2, bool)))
    tiny.assert_close([loss, grads], [0, np.zeros_like(x)], tolerance=0)
    tiny.assert_close(statistics, variables["batch_stats"], tolerance=0)


def test_fit_whitening_rejects_zero_regions():
    with pytest.raises(UserError, match="0 regions"):
        fit_whitening(np.zeros((0, 8)), 5)
