import dataclasses

import numpy as np
import pytest

from tests.data.test_feature_store import SPEC, create_store, make_image
from vgmt_jax.data.feature_pipeline import stream_batches
from vgmt_jax.data.feature_store import FeatureStore, Picture, make_grid_boxes
from vgmt_jax.data.image_names import NO_IMAGE
from vgmt_jax.data.records import Batch
from vgmt_jax.errors import UserError

EXTRACTED = dataclasses.replace(SPEC, max_side=800)
UNLABELED = dataclasses.replace(SPEC, labels=())


@pytest.mark.parametrize("in_memory", [False, True])
def test_for_model_returns_first_regions(tmp_path, in_memory):
    images = [make_image("a", 4), make_image("b", 1), make_image("c", 3)]
    model_spec = dataclasses.replace(SPEC, regions=2)
    truncated = [Picture(image.name, *(array[:2] for array in image[1:])) for image in images]
    expected = create_store(tmp_path / "expected", truncated, model_spec)
    store = create_store(tmp_path / "store", images)
    view = store.for_model(model_spec)
    if in_memory:
        view.load_into_memory()
    indices = np.array([NO_IMAGE, 0, 1, 2])
    assert view.spec == model_spec
    assert view.read(indices).tobytes() == expected.read(indices).tobytes()
    np.testing.assert_equal(tuple(view.lookup([2, 0])), tuple(expected.lookup([2, 0])))
    assert view.for_model(model_spec) is view
    assert store.lookup([0]).mask.sum() == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_side": 224}, "max_side=800.*max_side=224"),
        ({"max_side": 0}, "max_side=800"),
        ({"extractor": "grid"}, "model takes test .*extractor grid"),
        ({"regions": 8}, "4 regions per image, but the model takes 8"),
        ({"labels": ("dog", "cat")}, "label 0 is 'cat'.*'dog'"),
        ({"labels": ("cat", "dog", "fox")}, "of 2 labels.*'fox'"),
        ({"labels": ("0",)}, "another label set"),
    ],
)
def test_for_model_rejects_other_preprocessing(tmp_path, change, message):
    store = create_store(tmp_path, [make_image("a", 4), make_image("b", 4)], EXTRACTED)
    with pytest.raises(UserError, match=message):
        store.for_model(dataclasses.replace(EXTRACTED, **change))


def test_feature_spec_compares_extractor_but_not_plugin(tmp_path):
    spec = dataclasses.replace(SPEC, extractor="grid", plugin="grid.py")
    create_store(tmp_path, [make_image("a", 4)], spec)
    moved_plugin = dataclasses.replace(spec, plugin="moved/grid.py")
    store = create_store(tmp_path, [make_image("b", 4)], moved_plugin)
    assert (store.spec.extractor, store.spec.plugin) == ("grid", "grid.py")
    assert store.for_model(moved_plugin) is store
    with pytest.raises(UserError, match=r"extractor grid.*extractor patches"):
        create_store(tmp_path, [make_image("c", 4)], dataclasses.replace(spec, extractor="patches"))


def test_for_model_accepts_named_labels_for_imported_model(tmp_path):
    store = create_store(tmp_path, [make_image("a", 4)])
    assert store.for_model(dataclasses.replace(SPEC, labels=("0", "1"))) is store


def test_for_model_accepts_fewer_regions_only_if_counts_vary(tmp_path):
    def write_counts(name, counts):
        images = [
            make_image(str(index), count)._replace(labels=None)
            for index, count in enumerate(counts)
        ]
        return create_store(tmp_path / name, images, UNLABELED)

    model_spec = dataclasses.replace(UNLABELED, regions=9)
    for store in (write_counts("variable", [4, 2, 3]), write_counts("single", [4])):
        assert store.for_model(model_spec) is store
    with pytest.raises(UserError, match="the model takes 9"):
        write_counts("fixed", [4, 4, 4]).for_model(model_spec)


@pytest.mark.parametrize("boxes", [None, make_grid_boxes(2)])
@pytest.mark.parametrize("extraction", [{}, {"extractor": "grid", "max_side": 224}])
def test_for_model_does_not_truncate_grids_or_tokens(tmp_path, boxes, extraction):
    spec = dataclasses.replace(UNLABELED, has_boxes=boxes is not None, **extraction)
    store = create_store(tmp_path, [Picture("a", np.ones((4, 3)), boxes)], spec)
    with pytest.raises(UserError, match=r"the model takes 1\b"):
        store.for_model(dataclasses.replace(spec, regions=1))


def test_stream_batches_returns_first_regions(corpus):
    class SamplerStub:
        is_block_ordered = True

        def get_read_bounds(self, steps):
            return np.array([steps.start, steps.stop])

        def get_image_indices(self, step):
            return np.array([step + 1, step])

        def get_batch(self, step):
            return Batch(None, None, None)

    store = FeatureStore(corpus / "features")
    view = store.for_model(dataclasses.replace(store.spec, regions=2))
    (batch,) = stream_batches(SamplerStub(), view, range(1))
    np.testing.assert_equal(
        tuple(batch.regions), tuple(array[:, :2] for array in store.lookup([1, 0]))
    )
