import json

import pytest

from vgmt_jax.data.captions import read_captions, read_links
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.errors import UserError

NAMES = [f"train-{index}" for index in range(20)]


def write_coco(path, names=NAMES):
    images = [{"id": 100 - index, "file_name": f"{name}.jpg"} for index, name in enumerate(names)]
    captions = [
        {"image_id": 100 - index, "caption": f"View {view}\nof {name} "}
        for view in (1, 2)
        for index, name in enumerate(names)
    ]
    path.write_text(json.dumps({"images": images, "annotations": captions}))
    return path


def write_task2(directory):
    (directory / "raw").mkdir()
    (directory / "image_splits").mkdir()
    (directory / "image_splits/train_images.txt").write_text("\n".join(NAMES))
    for view in (1, 2):
        (directory / f"raw/train.{view}.en").write_text(
            "\n".join(f"View {view} of {name}" for name in NAMES)
        )
    return directory


@pytest.mark.parametrize("write", [lambda directory: write_coco(directory / "c.json"), write_task2])
def test_read_captions_aligns_images_and_splits_by_image(corpus, tmp_path, write):
    store = FeatureStore(corpus / "features")
    train, val = read_captions(write(tmp_path), "en", store, "error")
    assert val.source == ["View 1 of train-19", "View 2 of train-19"]
    assert len(train) == 38
    image_names = [store.names[index] for index in train.image_indices]
    assert [caption.split()[-1] for caption in train.source] == image_names


def test_read_captions_rejects_or_skips_missing_image(corpus, tmp_path):
    store = FeatureStore(corpus / "features")
    path = write_coco(tmp_path / "c.json", ["missing", *NAMES])
    with pytest.raises(UserError, match="2 of 42 images"):
        read_captions(path, "en", store, "error")
    assert len(read_captions(path, "en", store, "text_only")[0]) == 38


def test_read_captions_rejects_other_json(corpus, tmp_path):
    (tmp_path / "c.json").write_text('{"images": []}')
    with pytest.raises(UserError, match="not COCO's caption format"):
        read_captions(tmp_path / "c.json", "en", FeatureStore(corpus / "features"), "error")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('"a ""big""\tdog, running"\t"http://x"', 'a "big" dog, running'),
        ('"up" and "down"\thttp://x', '"up" and "down"'),
        ('"a 5 inch nail\thttp://x', '"a 5 inch nail'),
        ("`` a dog ''\thttp://x", "`` a dog ''"),
        ("caption\turl\na dog\thttp://x", "a dog"),
        ("id\tURL\tText\n17\thttp://x\ta dog", "a dog"),
    ],
)
def test_read_links_returns_caption(tmp_path, content, expected):
    (tmp_path / "links.tsv").write_text(content)
    assert [link[1:] for link in read_links(tmp_path / "links.tsv")] == [(expected, "http://x")]


@pytest.mark.parametrize(
    "content",
    ["17\ta dog\thttp://x", "a dog\thttp://x\t640", "http://x\ta dog", '"a\nb"\thttp://x'],
)
def test_read_links_rejects_ambiguous_columns(tmp_path, content):
    (tmp_path / "links.tsv").write_text(content)
    with pytest.raises(UserError, match=r"links\.tsv, line 1"):
        read_links(tmp_path / "links.tsv")
