import json
import shutil
from pathlib import Path

import pytest

from vgmt_jax import Translator
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.data.mentions import Degradation
from vgmt_jax.evaluation.data import load_evaluation_data
from vgmt_jax.evaluation.evaluate import evaluate_all
from vgmt_jax.metrics.scores import compute_scores
from vgmt_jax.metrics.settings import ScoringSettings
from vgmt_jax.text_files import encode_lines, read_lines

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"


def load_data(directory, split_names=None, **overrides):
    arguments = {"store": None, "missing_images": "error", "sees_images": False}
    arguments |= {"scoring": ScoringSettings()} | overrides
    return load_evaluation_data(Corpus(directory, "en", "de"), split_names, **arguments)


@pytest.mark.parametrize(("sees_images", "expected_count"), [(True, 11), (False, 12)])
def test_load_evaluation_data_skips_sentences_only_if_the_model_sees_images(
    corpus, tmp_path, sees_images, expected_count
):
    directory = shutil.copytree(corpus, tmp_path / "corpus")
    image_names = ["absent.jpg", *read_lines(directory / "test.images")[1:]]
    (directory / "test.images").write_bytes(encode_lines(image_names))
    store = FeatureStore(directory / "features")
    data = load_data(directory, store=store, missing_images="skip", sees_images=sees_images)
    assert {name: len(split) for name, split in data.splits.items()} == {"test": expected_count}


def test_load_evaluation_data_masks_the_requested_splits(corpus):
    data = load_data(corpus, ["val"], degradation=Degradation(colours=True))
    assert list(data.splits) == ["val"]
    assert any(data.splits["val"].masked_spans)


def test_evaluate_all_returns_json_results_for_splits_and_contrastive_pairs(tmp_path):
    corpus = FIXTURES / "corpus"
    shutil.copy(corpus / "test.en", tmp_path / "src.en")
    for name in ("correct.de", "incorrect.de"):
        shutil.copy(corpus / "test.de", tmp_path / name)
    scoring = ScoringSettings(commute=str(tmp_path), metrics=("ter",))
    data = load_data(corpus, scoring=scoring)
    assert list(data.get_held_out_splits()) == ["test", "commute"]

    overlap = {"pairs": 1, "sources": 2, "targets": 1}
    translator = Translator.load(FIXTURES / "imagit", beam=1)
    results, translations = evaluate_all(translator, data, scoring, overlaps={"commute": overlap})

    assert results == json.loads(json.dumps(results))
    expected = compute_scores(translations["test"], corpus / "test.de", "de", metrics=["ter"])
    assert results["test"] == expected | {"imagination": results["test"]["imagination"]}
    assert results["commute"] == {
        "sentences": expected["sentences"],
        "train_overlap": overlap,
        "contrastive_accuracy": 50,  # every pair is a tie
    }
