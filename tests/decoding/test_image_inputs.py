import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

from vgmt_jax.data.feature_store import FeatureSpec, Picture
from vgmt_jax.decoding import image_inputs
from vgmt_jax.errors import UserError

SENTENCES, TRANSLATIONS = ["A dog runs.", "A cat sleeps."], ["Ein Hund.", "Eine Katze."]
WIDTH = 64


def read_regions(store, index):
    regions = store.lookup([index])
    return Picture("", regions.features[regions.mask], regions.boxes[regions.mask])


def resolve_regions(translator, images, *options):
    split = translator.make_split(["A dog."] * len(images), images, *options)
    return split.store.lookup(split.image_indices)


def test_score_of_arrays_with_boxes_equals_score_from_store(mmt_translator, sample_store):
    names = sample_store.names[:2]
    expected = mmt_translator.score(SENTENCES, TRANSLATIONS, names, sample_store)
    first, second = (read_regions(sample_store, index) for index in range(2))
    assert mmt_translator.score(SENTENCES, TRANSLATIONS, [first, second]) == expected
    assert mmt_translator.score(SENTENCES, TRANSLATIONS, [second, first]) != expected
    mixed = iter([first, names[1]])
    assert (
        mmt_translator.score(iter(SENTENCES), iter(TRANSLATIONS), mixed, sample_store) == expected
    )


def test_score_treats_none_as_missing_image(mmt_translator, sample_store):
    inputs = SENTENCES, TRANSLATIONS, [read_regions(sample_store, 0), None]
    with pytest.raises(UserError, match="line 2: 1 of 2 images"):
        mmt_translator.score(*inputs)
    first, skipped = mmt_translator.score(*inputs, missing_images="skip")
    assert skipped is None
    _, second = mmt_translator.score(*inputs[:2], missing_images="text_only")
    assert mmt_translator.score(*inputs, missing_images="text_only") == [first, second]


@pytest.mark.parametrize("convert", [np.asarray, list, lambda x: jnp.asarray(x, jnp.bfloat16)])
def test_make_split_pads_arrays_and_substitutes_image_box(mmt_translator, convert):
    features = np.random.default_rng(0).integers(-9, 9, (2, 5, WIDTH)).astype(float)
    regions = resolve_regions(mmt_translator, convert(features))
    np.testing.assert_array_equal(regions.features[:, :5], features)
    assert regions.mask.sum(axis=1).tolist() == [5, 5]
    assert (regions.boxes[regions.mask] == [0, 0, 1, 1]).all()


@pytest.mark.slow
def test_make_split_takes_torch_tensors(mmt_translator):
    import torch

    features = torch.arange(2.0 * WIDTH).reshape(2, 1, WIDTH).bfloat16().requires_grad_()
    regions = resolve_regions(mmt_translator, features)
    np.testing.assert_array_equal(regions.features[:, 0].ravel(), np.arange(2 * WIDTH))


def test_make_split_derives_boxes_of_grid(mmt_translator):
    regions = resolve_regions(mmt_translator, [np.ones((2, 2, WIDTH))])
    assert regions.boxes[0, 1].tolist() == [0, 0.5, 0.5, 1]


def test_default_boxes_follow_spec_and_are_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(image_inputs.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(image_inputs.logger, "propagate", False)
    spec, image = FeatureSpec("logged once", width=3, regions=4), Picture("", np.ones((4, 3)))
    for _ in range(2):
        assert image_inputs._fill_missing_fields(image, spec).boxes[2].tolist() == [0.5, 0, 1, 0.5]
    assert caplog.text.count("2x2 grid") == 1
    without_boxes = dataclasses.replace(spec, has_boxes=False)
    assert image_inputs._fill_missing_fields(image, without_boxes).boxes is None


@pytest.mark.parametrize(
    ("sentences", "images", "message"),
    [
        (["a"], [np.ones((6, 3))], r"images\[0\]: .*\[6, 3\], but expected \[1 to 6 regions, 64\]"),
        (["a"], [np.ones((7, WIDTH))], r"shape \[7, 64\]"),
        (["a"], [np.ones((0, WIDTH))], r"shape \[0, 64\]"),
        (["a"] * 6, np.ones((6, WIDTH)), r"shape \[64\]"),
        (["a"], np.ones((6, WIDTH)), "6 images for 1 sentences"),
        (["a"], [np.ones((8, 8, 3), np.uint8)], "give a PIL image"),
        (["a"], [np.full((6, WIDTH), np.nan)], "not finite"),
        (["a"], [Picture("", np.ones((6, WIDTH)), np.ones((5, 4)))], "boxes of shape"),
        (["a"], [{}], "expected an array of real numbers, not dict"),
        (["a"], [Image.new("RGB", (8, 8))], "did not come from `vgmt extract`"),
        (["a"], Image.new("RGB", (8, 8)), "expected a list of images"),
        (["a"], "a.jpg", "expected a list of images"),
        ("a", None, "sentences: expected a list of strings, not str"),
        (["a", None], None, r"sentences\[1\]: expected a string, not None"),
    ],
)
def test_translate_rejects_invalid_input(mmt_translator, sentences, images, message):
    with pytest.raises(UserError, match=message):
        mmt_translator.translate(sentences, images)
