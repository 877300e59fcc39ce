"""Models, batches and experiments that are small enough to test."""

import functools
import sys

import jax
import numpy as np

from vgmt_jax.commands.train import parse_overrides
from vgmt_jax.data.examples import RaggedTokens, collate
from vgmt_jax.data.feature_store import FeatureSpec
from vgmt_jax.data.records import Batch, Regions
from vgmt_jax.experiment.config import load_config
from vgmt_jax.main import main
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.noise import TrainingRng
from vgmt_jax.models.spec import ModelSpec, TransformerSettings
from vgmt_jax.tokenization.tokenizer import NUM_SPECIAL_TOKENS
from vgmt_jax.training.data_parallel import DataParallel

VOCABULARY = 40
GERMAN, ENGLISH = 0, 1
FEATURES = FeatureSpec("test", width=12, regions=5, labels=tuple("abcdefg"))
SMALL_IMAGIT = {"channels": 4, "grid": 2, "condition_size": 5, "noise_size": 3, "visual_width": 6}
SMALL_IMAGIT |= {"discriminator_width": 8, "captioner_width": 8}
IMAGIT_FLAGS = (
    *(f"options.imagit.{k}={v}" for k, v in SMALL_IMAGIT.items()),
    "translation.epochs=3",
)


@functools.cache
def build_tiny_model(architecture, norm="pre", **options):
    """Returns a model and entirely random weights: no bias is 0 and no scale is 1."""
    settings = TransformerSettings(width=16, feed_forward=24, heads=2, layers=2, norm=norm)
    if architecture == "imagit":
        options = SMALL_IMAGIT | options
    spec = ModelSpec(architecture, settings, VOCABULARY, ("de", "en", "img"), FEATURES, options)
    model = build_model(spec)
    return model, make_random_variables(model)


def make_random_variables(model):
    random = np.random.default_rng(0)

    def draw_weight(path, shape_struct):
        mean = 1 if path[-1].key in ("scale", "var") else 0
        return (mean + random.normal(0, 0.2, shape_struct.shape).clip(-0.8, 0.8)).astype(np.float32)

    return jax.tree.map_with_path(draw_weight, model.get_variable_shapes())


def make_sentences(count, language, seed=0, max_length=7):
    random = np.random.default_rng([seed, language])
    lengths = random.integers(1, max_length + 1, count)
    token_ids = [
        random.integers(NUM_SPECIAL_TOKENS, VOCABULARY, length).tolist() for length in lengths
    ]
    return RaggedTokens.from_token_ids(token_ids, language)


def make_regions(batch_size, seed=0):
    random = np.random.default_rng(seed)
    shape = (batch_size, FEATURES.regions)
    return Regions(
        features=random.normal(size=(*shape, FEATURES.width)).astype(np.float16),
        boxes=random.random((*shape, 4), np.float32),
        labels=random.integers(len(FEATURES.labels), size=shape, dtype=np.int32),
        scores=random.random(shape, np.float32),
        mask=np.arange(FEATURES.regions)
        < random.integers(2, FEATURES.regions + 1, (batch_size, 1)),
    )


def make_batch(batch_size=8, *, joined=False, has_images=True, length=10, slots=None):
    """`batch_size` sentence pairs: one in each sequence, unless `slots` packs them."""
    source, target = make_sentences(batch_size, ENGLISH), make_sentences(batch_size, GERMAN)
    slots = np.arange(batch_size)[:, None] if slots is None else np.array(slots)
    regions = None
    if has_images:
        regions = jax.tree.map(lambda field: field[slots[:, 0]], make_regions(batch_size))
        regions = regions._replace(mask=regions.mask & (slots[:, :1] >= 0))
    if joined:
        return Batch(collate([source, target], slots, 2 * length), None, regions)
    return Batch(
        collate([source], slots, length), collate([target.drop_final_eos()], slots, length), regions
    )


def make_rng(batch_size, step=0):
    return TrainingRng.for_examples(0, step, np.arange(batch_size))


def jit_on_devices(function, count=1):
    """Compiles a function of (replicated, batch) for some devices."""
    return DataParallel(jax.devices()[:count]).jit(function)


def assert_close(actual, expected, tolerance=1e-5):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance),
        actual,
        expected,
    )


def make_train_flags(config, corpus, workdir, *extra_settings):
    """Returns a command line for a few steps of a narrow model."""
    settings = ["model.width=32", "model.feed_forward=32", "model.layers=1", "search.beam=2"]
    settings += [f"data.dir={corpus}", f"data.features={corpus}/features"]
    settings += ["train.precision=float32"]  # the default follows the processor
    for stage in load_config(config).stages:
        schedule = ("batch_size=16", "epochs=2", "min_steps=0", "validations=2")
        settings += [f"{stage}.{setting}" for setting in schedule]
    overrides = [f"--config.{setting}" for setting in (*settings, *extra_settings)]
    return ["train", f"--config={config}", f"--workdir={workdir}", *overrides]


def load_tiny_config(config, corpus, *extra_settings):
    _, _, _, *flags = make_train_flags(config, corpus, "", *extra_settings)
    return load_config(config, parse_overrides(flags))


def run_train(config, corpus, workdir, *extra_settings):
    return main(make_train_flags(config, corpus, workdir, *extra_settings))


def make_command(setup_code="pass", **limits):
    """Returns the command that runs `vgmt` in a subprocess, after `setup_code` and `limits`."""
    limit_calls = [
        f"resource.setrlimit(resource.RLIMIT_{name}, ({n}, {n}))" for name, n in limits.items()
    ]
    run = "from vgmt_jax.main import main; sys.exit(main())"
    return [
        sys.executable,
        "-c",
        "; ".join(["import resource, signal, sys", setup_code, *limit_calls, run]),
    ]
