"""Evaluates saved models on a corpus. Their work directories say what they were trained on."""

from collections.abc import Sequence
from pathlib import Path

from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.public_corpora import find_corpus
from vgmt_jax.data.splits import MissingImages
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.data import load_evaluation_data
from vgmt_jax.evaluation.evaluate import evaluate_all
from vgmt_jax.evaluation.overlap import count_overlap
from vgmt_jax.evaluation.results import Results
from vgmt_jax.experiment.training_text import read_training_splits
from vgmt_jax.metrics.settings import ScoringSettings
from vgmt_jax.ops.matmul import Precision
from vgmt_jax.paths import as_path


def evaluate(
    model: str | Path | list[str | Path],
    data: str | Path,
    features: str | Path | None = None,
    *,
    splits: str | Sequence[str] | None = None,
    missing_images: MissingImages = "error",
    beam: int | None = None,
    length_penalty: float | None = None,
    precision: Precision = "float32",
    guidance: float = 1.0,
    metrics: Sequence[str] = (),
    paraphrases: str | Path = "",
    mlt: str | Path = "",
    commute: str | Path = "",
) -> Results:
    """Translates and scores a corpus's test sets, as `vgmt evaluate` does.

    Args:
        model: A model directory, or several for an ensemble.
        data: A corpus directory, a Multi30k checkout, or `tfds:<name>`.
        features: The feature store of the corpus's images, if the model takes images.
        splits: The names of the splits to score, such as `["val"]`. By default, all test sets.
        missing_images: What to do with a sentence whose image is not in `features`.
        beam: The beam size. By default, the model's.
        length_penalty: The exponent of the length normalization. By default, the model's.
        precision: The dtype of the search's matmuls.
        guidance: The weight of the image in search and contrastive scoring; 1 is the plain model.
        metrics: Registered metrics to compute besides the default ones, such as `"ter"`.
        paraphrases: METEOR's paraphrase table for the target language.
        mlt: A file or directory of ambiguous words, for lexical accuracy.
        commute: A directory of contrastive pairs, which are scored as the split `commute`.

    Returns:
        Each split's scores, in the format of `results.json`.
    """
    directories = [as_path(path) for path in (model if isinstance(model, list) else [model])]
    scoring = ScoringSettings(
        paraphrases=str(paraphrases),
        mlt=str(mlt),
        commute=str(commute),
        metrics=tuple(metrics.split(",") if isinstance(metrics, str) else metrics),
    )
    scoring.check()
    translator = Translator.load(
        *directories,
        beam=beam,
        length_penalty=length_penalty,
        precision=precision,
        guidance=guidance,
    )
    sees_images, store = translator.model.sees_pictures, None
    if translator.metadata.model.features:
        store = translator.trained.open_store(
            features, missing_images if sees_images else "text_only"
        )

    languages = translator.metadata.source, translator.metadata.target
    corpus = Corpus(find_corpus(data, *languages), *languages)
    if isinstance(splits, str):
        splits = splits.split(",")
    split_names = [name.lower() for name in splits] if splits else corpus.list_test_names()
    if not split_names:
        raise UserError(
            f"{corpus.directory}: has no test set in {' and '.join(languages)}; "
            f"{corpus.describe_files()}"
        )
    evaluation_data = load_evaluation_data(
        corpus,
        split_names,
        store=store,
        missing_images=missing_images,
        sees_images=sees_images,
        scoring=scoring,
    )
    training_splits = read_training_splits(directories, corpus)
    overlaps = count_overlap(evaluation_data.get_held_out_splits(), training_splits)
    return evaluate_all(translator, evaluation_data, scoring, overlaps=overlaps).results
