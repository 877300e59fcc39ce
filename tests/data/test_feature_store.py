import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from vgmt_jax import storage
from vgmt_jax.data.feature_store import FeatureSpec, FeatureStore, Picture, write_store
from vgmt_jax.data.image_names import NO_IMAGE, NameIndex
from vgmt_jax.errors import UserError
from vgmt_jax.paths import as_path

SPEC = FeatureSpec("test", width=3, regions=4, labels=("cat", "dog"))


def make_image(name, count=2):
    rng = np.random.default_rng(list(name.encode()))
    features, boxes = rng.normal(size=(count, 3)), rng.random((count, 4))
    return Picture(name, features, boxes, rng.integers(2, size=count), rng.random(count))


def create_store(directory, images, spec=SPEC):
    with write_store(directory, spec, shard_size=2) as writer:
        for image in images:
            writer.add(image)
    return FeatureStore(directory)


def test_lookup_round_trips_across_shards_and_additions(tmp_path):
    images = [make_image(f"{index}.jpg", count=index % 4 + 1) for index in range(7)]
    create_store(tmp_path, images[:3])
    order = [6, 0, NO_IMAGE, 3, 2, 3]
    regions = create_store(tmp_path, images[3:]).lookup(order)
    assert not regions.mask[2].any()
    for index in (0, 1, 3, 4, 5):
        for actual, expected in zip(regions[:4], images[order[index]][1:], strict=True):
            np.testing.assert_array_equal(
                actual[index][regions.mask[index]], expected.astype(np.float16)
            )


def test_write_store_accepts_regions_without_boxes_and_labels(tmp_path):
    spec = FeatureSpec("pooled", width=3, regions=1, has_boxes=False)
    store = create_store(tmp_path, [Picture("a", np.ones((1, 3)))], spec)
    assert store.spec == spec
    assert store.lookup([0]).features.tolist() == [[[1, 1, 1]]]


def test_feature_store_rejects_interrupted_write_until_resumed(tmp_path):
    def generate_until_interrupt():
        yield from map(make_image, "abc")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        create_store(tmp_path, generate_until_interrupt())
    with pytest.raises(UserError, match="is incomplete"):
        FeatureStore(tmp_path)
    assert create_store(tmp_path, [make_image("d")]).names == list("abcd")


def test_feature_store_rejects_truncated_shard(tmp_path):
    create_store(tmp_path, map(make_image, "abc"))
    shard = tmp_path / "shard-00001.bin"
    shard.write_bytes(shard.read_bytes()[:-2])
    with pytest.raises(UserError, match=r"shard-00001\.bin: .* truncated"):
        FeatureStore(tmp_path)


def test_feature_store_rejects_newer_format(tmp_path):
    create_store(tmp_path, [make_image("a")])
    (tmp_path / "store.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="version 99 is newer"):
        FeatureStore(tmp_path)


def test_write_store_and_for_model_reject_other_detector(tmp_path):
    store, other = (
        create_store(tmp_path, [make_image("a")]),
        dataclasses.replace(SPEC, detector="other"),
    )
    with pytest.raises(UserError, match="cannot be added"):
        create_store(tmp_path, [make_image("b")], other)
    with pytest.raises(UserError, match="the model takes other"):
        store.for_model(other)
    assert FeatureStore(tmp_path).names == ["a"]


def test_write_store_rejects_locked_or_foreign_directory(tmp_path):
    with write_store(tmp_path / "store", SPEC), pytest.raises(UserError, match="another process"):
        create_store(tmp_path / "store", [])
    with pytest.raises(UserError, match="is not empty"):
        create_store(tmp_path, [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": np.full((2, 3), np.nan)}, "not finite"),
        ({"features": np.full((2, 3), 1e6)}, "not finite"),
        ({"features": np.ones((2, 5))}, "width 5"),
        ({"boxes": np.full((2, 4), 200.0)}, "outside"),
        ({"labels": None}, "labels"),
    ],
)
def test_write_store_rejects_invalid_regions(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        create_store(tmp_path, [make_image("a")._replace(**change)])


def test_find_ignores_directory_extension_and_case(tmp_path):
    store = create_store(tmp_path, map(make_image, ["Été.JPG", "a/1.jpg", "b/1.jpg", "a/2.png"]))
    for name in ("été", "photos/e\u0301te\u0301.jpg", "ÉTÉ.jpg#367178"):
        assert store.find(name) == 0
    assert [store.find(name) for name in ("b/1", "c\\a\\1.jpg", "2")] == [2, 1, 3]
    assert [store.find(name) for name in ("b/2.png", "3", "")] == [NO_IMAGE] * 3
    with pytest.raises(UserError, match=r"could mean a/1\.jpg, b/1\.jpg"):
        store.find("1.jpg")


def snapshot_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != ".lock"}


def downgrade_to_version_1(directory):
    manifest = json.loads((directory / "store.json").read_text())
    version_1 = {key: manifest[key] for key in ("spec", "complete", "shard_sizes")}
    (directory / "store.json").write_text(json.dumps(version_1 | {"format_version": 1}))
    for path in directory.glob("*.digests"):
        path.unlink()


def test_write_store_restores_files_after_rejection(tmp_path):
    invalid = make_image("z")._replace(features=np.full((2, 3), 70_000))
    with pytest.raises(UserError, match="not finite"):
        create_store(
            tmp_path, [*map(make_image, "abc"), invalid], dataclasses.replace(SPEC, detector="x")
        )
    assert snapshot_files(tmp_path) == {}
    create_store(tmp_path, map(make_image, "abc"))
    expected = snapshot_files(tmp_path)
    with pytest.raises(UserError, match="not finite"):
        create_store(tmp_path, [*map(make_image, "defgh"), invalid])
    assert snapshot_files(tmp_path) == expected


@pytest.mark.parametrize("failing_write", range(1, 13))
def test_write_store_stays_readable_and_resumes_after_crash(tmp_path, monkeypatch, failing_write):
    create_store(tmp_path, map(make_image, "abc"))
    write_atomically, calls = storage.write_atomically, itertools.count(1)

    def write_until_crash(path, content):
        if next(calls) >= failing_write:
            raise KeyboardInterrupt
        write_atomically(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "write_atomically", write_until_crash)
        with pytest.raises(KeyboardInterrupt):
            create_store(tmp_path, map(make_image, "defgh"))
    assert FeatureStore(tmp_path).names == list("abc")
    with write_store(tmp_path, SPEC) as writer:
        assert len(writer.names) == 3 + 2 * max(0, (failing_write - 2) // 5)  # 5 writes per shard
        for name in sorted(set("defgh") - writer.names):
            writer.add(make_image(name))
    expected = np.float16([make_image(name).features for name in "abcdefgh"])
    np.testing.assert_array_equal(FeatureStore(tmp_path).lookup(range(8)).features[:, :2], expected)


@pytest.mark.parametrize("name", ["shard-00001.bin", "shard-00001.json", "shard-00001.digests"])
def test_write_store_does_not_replace_foreign_files(tmp_path, name):
    create_store(tmp_path, [make_image("a")])
    (tmp_path / name).write_text("the user's")
    expected = snapshot_files(tmp_path)
    with pytest.raises(UserError, match=f"{name}: is not part of this store"):
        create_store(tmp_path, [make_image("b")])
    assert snapshot_files(tmp_path) == expected


def test_write_store_extends_version_1_fixture(tmp_path):
    fixture = Path(__file__).parents[1] / "fixtures/v1/corpus/features"
    original = FeatureStore(shutil.copytree(fixture, tmp_path / "store"))
    indices = np.arange(len(original.names))
    records, digest = original.read(indices).tobytes(), original.digest_records(indices)
    added = make_image("new")._replace(features=np.ones((2, original.spec.width)))
    extended = create_store(tmp_path / "store", [added], original.spec)
    assert extended.names == [*original.names, "new"]
    assert extended.read(indices).tobytes() == records
    assert extended.digest_records(indices) == digest


def test_fingerprint_and_digest_records_cover_every_record(tmp_path):
    images = [make_image(str(number)) for number in range(40)]
    changed = [images[0], images[1]._replace(scores=np.zeros(2)), *images[2:]]
    first, second = (
        create_store(tmp_path / "first", images),
        create_store(tmp_path / "second", changed),
    )
    assert first.fingerprint != second.fingerprint
    assert first.digest_records(range(40)) != second.digest_records(range(40))
    assert first.digest_records([39, NO_IMAGE, 0]) == second.digest_records([39, 0])
    expected = first.digest_records(range(40))
    downgrade_to_version_1(tmp_path / "first")
    assert FeatureStore(tmp_path / "first").digest_records(range(40)) == expected


def test_name_index_matches_coco_ids_and_file_names():
    file_names = ["COCO_val2014_000000391895.jpg", "train2017/000000391895.jpg"]
    assert NameIndex(["42", "391895"], "store").find(file_names).tolist() == [1, 1]
    for file_name in file_names:
        assert NameIndex(["a", file_name], "store").find(["391895"]).tolist() == [1]
    with pytest.raises(UserError, match="could mean"):
        NameIndex(file_names, "store").find(["391895"])


@pytest.mark.parametrize(
    "names",
    [
        ("391895.jpg", "COCO_val2014_000000391895.jpg"),
        ("391895", "frame_000000391895.jpg"),
        ("7", "007.jpg"),
        ("COCO_train2014_000000000009.jpg", "COCO_val2014_000000000009.jpg"),
    ],
)
def test_name_index_keeps_unrelated_numbers_distinct(names):
    for stored, query in (names, reversed(names)):
        assert NameIndex([stored], "store").find([query]).tolist() == [NO_IMAGE]


def test_write_store_rolls_back_in_bucket(tmp_path):
    directory = as_path(f"memory://{tmp_path.name}/store")
    store = create_store(directory, map(make_image, "abc"))
    expected = snapshot_files(directory)
    with pytest.raises(UserError, match="already contains a"):
        create_store(directory, map(make_image, "defa"))
    assert snapshot_files(directory) == expected
    digest, fingerprint = store.digest_records([2, 0]), store.fingerprint
    downgrade_to_version_1(directory)
    assert FeatureStore(directory).digest_records([2, 0]) == digest
    assert FeatureStore(directory).fingerprint != fingerprint
