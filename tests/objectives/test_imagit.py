"""ImagiT's losses against the paper's equations, computed in NumPy from the weights."""

import functools
import itertools

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit, log_softmax

from tests import tiny
from vgmt_jax.models.noise import DropoutRates
from vgmt_jax.objectives.base import bind_model
from vgmt_jax.objectives.imagit import (
    CaptioningLoss,
    DiscriminatorLoss,
    GeneratorLoss,
    ImagiTLossWeights,
)
from vgmt_jax.objectives.translation import TranslationLoss
from vgmt_jax.tokenization.tokenizer import MASK
from vgmt_jax.training.step import ComputeConfig, Update, create_train_state, train_step

MODEL, VARIABLES = tiny.build_tiny_model("imagit")
PARAMS, WEIGHTS, BATCH_SIZE = VARIABLES["params"], ImagiTLossWeights(), 6
BATCH = tiny.make_batch(BATCH_SIZE)
GENERATOR_SUBMODULES = tuple(name for name in PARAMS if name not in MODEL.training_only)


def apply_linear(x, weights):
    return x @ weights["kernel"] + weights.get("bias", 0)


def leaky_relu(x):
    return np.maximum(x, 0.2 * x)


def whiten_real_images():
    constants = VARIABLES["constants"]["whitening"]
    pairs = zip(BATCH.regions.features.astype(float), BATCH.regions.mask, strict=True)
    return [
        (features[mask] - constants["mean"]) @ constants["projection"] for features, mask in pairs
    ]


def discriminate(tokens, sentence=None):
    """Returns D(x), or D(x, s)."""
    weights = PARAMS["discriminator"]
    summary = leaky_relu(
        apply_linear(leaky_relu(apply_linear(tokens, weights["trunk_0"])), weights["trunk_1"])
    ).mean(0)
    if sentence is None:
        return expit(apply_linear(summary, weights["unconditional_head"]))
    joint = leaky_relu(apply_linear(np.concatenate([summary, sentence]), weights["joint"]))
    return expit(apply_linear(joint, weights["conditional_head"]))


def compute_caption_loss(images):
    weights, losses = PARAMS["captioner"], []
    embedding, lstm = weights["words"]["embedding"], weights["lstm"]
    for image, tokens, segments in zip(
        images, BATCH.source.tokens, BATCH.source.segments, strict=True
    ):
        cell, hidden = np.split(apply_linear(image.mean(0), weights["start"]), 2)
        hidden = np.tanh(hidden)
        for token, next_token in itertools.pairwise(tokens[: segments.sum()]):
            x = embedding[token] * len(hidden) ** 0.5
            i, f, g, o = (
                apply_linear(x, lstm[f"i{gate}"]) + apply_linear(hidden, lstm[f"h{gate}"])
                for gate in "ifgo"
            )
            cell = expit(f) * cell + expit(i) * np.tanh(g)
            hidden = expit(o) * np.tanh(cell)
            logits = apply_linear(hidden, weights["output"]) @ embedding.T + weights["word_bias"]
            losses.append(-log_softmax(logits)[next_token])
    return np.mean(losses)


def compute_metrics(objective, batch=BATCH):
    rng = tiny.make_rng(len(batch.source.tokens))
    metrics = tiny.jit_on_devices(lambda v, b: objective(v, b, rng).metrics)(VARIABLES, batch)
    return {name: float(value.compute()) for name, value in metrics.items()}


@pytest.fixture(scope="module")
def forward_outputs():
    def run_forward(variables, batch):
        model, rng = bind_model(MODEL, variables), tiny.make_rng(BATCH_SIZE)
        return model.imagine(batch.source, rng), bind_model(MODEL, variables)(batch, rng)

    return jax.device_get(tiny.jit_on_devices(run_forward)(VARIABLES, BATCH))


def test_captioning_loss_equals_equation_10_on_real_images():
    tiny.assert_close(
        compute_metrics(CaptioningLoss(MODEL))["captioning_loss"],
        compute_caption_loss(whiten_real_images()),
    )


def test_discriminator_loss_equals_equation_16_and_mismatch_term(forward_outputs):
    imagined, real = forward_outputs[0], whiten_real_images()
    equation_16 = [
        -(
            np.log(discriminate(i))
            + np.log(1 - discriminate(f1))
            + np.log(discriminate(i, s))
            + np.log(1 - discriminate(f1, s))
        )
        / 2
        for i, f1, s in zip(real, imagined.tokens, imagined.sentence, strict=True)
    ]
    other_sentences = np.roll(imagined.sentence, -1, axis=0)
    mismatch = [
        -np.log(1 - discriminate(i, s)) / 2 for i, s in zip(real, other_sentences, strict=True)
    ]
    metrics = compute_metrics(DiscriminatorLoss(MODEL, WEIGHTS))
    tiny.assert_close(metrics["discriminator_loss"], np.mean(equation_16))
    tiny.assert_close(metrics["mismatch_loss"], np.mean(mismatch))


def test_generator_loss_equals_equations_10_13_14_with_kl_and_ranking(forward_outputs):
    (imagined, logits), real = forward_outputs, [image.mean(0) for image in whiten_real_images()]
    mean, variance = imagined.condition.mean, np.exp(imagined.condition.log_variance)

    def compute_cosine(a, b):
        return a @ b / np.linalg.norm(a) / np.linalg.norm(b)

    def compute_hinge(index, other_index):
        pooled = imagined.tokens[index].mean(0)
        return max(
            0, 0.1 - compute_cosine(pooled, real[index]) + compute_cosine(pooled, real[other_index])
        )

    translation = [
        -log_softmax(logits[index, position])[token]
        for index, length in enumerate(BATCH.target.segments.sum(axis=1))
        for position, token in enumerate([*BATCH.target.tokens[index, 1:length], 1])
    ]
    pairs = zip(imagined.tokens, imagined.sentence, strict=True)
    expected = {
        "adversarial_loss": np.mean(
            [-np.log(discriminate(f1)) / 2 - np.log(discriminate(f1, s)) / 2 for f1, s in pairs]
        ),
        "captioning_loss": compute_caption_loss(imagined.tokens),
        "translation_loss": np.mean(translation),
        "kl_loss": np.mean(-np.log(variance**0.5) + (variance + mean**2) / 2 - 0.5),
        "ranking_loss": sum(
            compute_hinge(n, m) for n in range(BATCH_SIZE) for m in range(BATCH_SIZE) if m != n
        )
        / BATCH_SIZE,
    }
    tiny.assert_close(
        compute_metrics(GeneratorLoss(MODEL, WEIGHTS, TranslationLoss(MODEL))), expected
    )


def test_ranking_loss_excludes_captions_of_same_image():
    duplicated = tiny.make_batch(BATCH_SIZE, slots=[[0], [0]])
    assert (
        compute_metrics(GeneratorLoss(MODEL, WEIGHTS, TranslationLoss(MODEL)), duplicated)[
            "ranking_loss"
        ]
        == 0
    )


def build_gan_step(weights=WEIGHTS):
    updates = [
        Update(DiscriminatorLoss(MODEL, weights), optax.sgd(1.0, momentum=0.5), ("discriminator",)),
        Update(
            GeneratorLoss(MODEL, weights, TranslationLoss(MODEL)),
            optax.sgd(1 / 40),
            GENERATOR_SUBMODULES,
        ),
    ]
    return updates, functools.partial(
        train_step, updates, DropoutRates(0.1), ComputeConfig("float32")
    )


def find_changed_submodules(updates, batch=BATCH):
    step = functools.partial(train_step, updates, DropoutRates(), ComputeConfig("float32"))
    after = tiny.jit_on_devices(step)(create_train_state(VARIABLES, updates, 0), batch)[0].variables
    return {
        name if collection == "params" else collection
        for collection, submodules in VARIABLES.items()
        for name in submodules
        if not jax.tree.all(jax.tree.map(np.array_equal, submodules[name], after[collection][name]))
    }


def test_train_step_updates_only_listed_submodules():
    (discriminator, generator), _ = build_gan_step()
    assert find_changed_submodules([discriminator]) == {"discriminator"}
    assert find_changed_submodules([generator]) == {*GENERATOR_SUBMODULES, "batch_stats"}
    assert not {"discriminator", "captioner"} & set(GENERATOR_SUBMODULES)


def test_train_step_without_images_trains_only_translation():
    updates, step = build_gan_step()
    state = create_train_state(VARIABLES, updates, 0)
    state = state._replace(optimizer_states=jax.tree.map(np.ones_like, state.optimizer_states))
    after, metrics = tiny.jit_on_devices(step)(state, tiny.make_batch(BATCH_SIZE, has_images=False))
    assert list(metrics) == ["translation_loss"]
    tiny.assert_close(after.variables["params"]["discriminator"], PARAMS["discriminator"], 0)
    tiny.assert_close(after.variables["batch_stats"], VARIABLES["batch_stats"], 0)


@pytest.mark.parametrize("loss", ["adversarial", "captioning", "ranking"])
def test_visual_loss_updates_generator_and_encoder(loss):
    loss_weights = dict.fromkeys(
        ("translation", "captioning", "adversarial", "kl", "ranking"), 0
    ) | {loss: 1}
    (_, generator), _ = build_gan_step(weights=ImagiTLossWeights(**loss_weights))
    assert find_changed_submodules([generator]) == {"words", "encoder", "generator", "batch_stats"}


def test_train_step_is_invariant_to_padding_and_device_count():
    updates, step = build_gan_step()
    state = create_train_state(VARIABLES, updates, 0)
    padded = tiny.make_batch(
        BATCH_SIZE, length=13, slots=[[0], [1], [2], [3], [4], [5], *[[-1]] * 6]
    )
    tiny.assert_close(
        tiny.jit_on_devices(step, 4)(state, padded), tiny.jit_on_devices(step)(state, BATCH), 2e-4
    )


def test_train_step_ignores_microbatch_of_padding():
    updates, step = build_gan_step()
    state = create_train_state(VARIABLES, updates, 0)
    accumulating_step = functools.partial(
        train_step, updates, DropoutRates(0.1), ComputeConfig("float32", accumulate=2)
    )
    padded = tiny.make_batch(BATCH_SIZE, slots=[[0], [1], [2], [3], [4], [5], *[[-1]] * 6])
    expected = tiny.jit_on_devices(step)(state, BATCH)
    tiny.assert_close(tiny.jit_on_devices(accumulating_step)(state, padded), expected, 2e-4)


def test_captioning_loss_excludes_mask_targets():
    tokens = BATCH.source.tokens.copy()
    tokens[:, 1] = MASK
    batch = BATCH._replace(source=BATCH.source._replace(tokens=tokens))
    loss = jax.jit(lambda: CaptioningLoss(MODEL)(VARIABLES, batch, None).metrics)()[
        "captioning_loss"
    ]
    assert loss.count == (BATCH.source.segments[:, 2:] > 0).sum()
