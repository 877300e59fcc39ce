"""Runs every analysis that applies to a model and a test set, and records why others do not."""

import logging
from collections.abc import Callable, Iterable

import msgspec

from vgmt_jax.analysis.decoder_attention import analyze_decoder_attention
from vgmt_jax.analysis.degradation import analyze_colors, analyze_entities
from vgmt_jax.analysis.inputs import AnalysisInputs, NotApplicableError, concatenate_splits
from vgmt_jax.analysis.probes import run_probes
from vgmt_jax.analysis.records import Analysis, Findings
from vgmt_jax.analysis.retrieval import analyze_retrieval
from vgmt_jax.analysis.verdict import decide_pretrained_verdict, decide_translator_verdict
from vgmt_jax.analysis.word_attention import analyze_word_attention
from vgmt_jax.analysis.wrong_image import analyze_wrong_images
from vgmt_jax.data.splits import Split
from vgmt_jax.decoding.translator import Translator
from vgmt_jax.evaluation.data import CONTRASTIVE_SPLIT_NAME
from vgmt_jax.evaluation.evaluate import evaluate_all
from vgmt_jax.evaluation.overlap import count_overlap, describe_overlap, read_for_overlap
from vgmt_jax.evaluation.results import Overlap

logger = logging.getLogger(__name__)


def run_analyses(inputs: AnalysisInputs, training_splits: Iterable[Split]) -> Analysis:
    """Runs all analyses that apply, and decides whether the model uses the image.

    Args:
        inputs: The result of `load_inputs`.
        training_splits: The text that the model was trained on, for the train/test overlap.
    """
    not_run: dict[str, str] = {}
    split_name = inputs.split.name
    overlaps = _count_overlaps(inputs, training_splits)
    # It runs first, so that a `word` that is not in the split fails before any translation.
    word_attention = _run_if_applicable(not_run, "word_attention", analyze_word_attention, inputs)
    if inputs.model.translates:
        findings, translations = _analyze_translator(inputs, overlaps, not_run)
        verdict = decide_translator_verdict(inputs, findings, translations)
    else:
        findings = _analyze_pretrained(inputs, not_run)
        verdict = decide_pretrained_verdict(inputs, findings)
    reason = verdict.reason
    verdict_splits = [split_name]
    if inputs.pooled_splits and inputs.sees_images and inputs.has_images:
        verdict_splits += [split.name for split in inputs.pooled_splits]
        reason += f" The test pools {' and '.join(verdict_splits)}."
    for name in verdict_splits:
        if name in overlaps:
            reason += " " + describe_overlap(name, overlaps[name])
    return Analysis(
        weights_checksum=inputs.trained.compute_checksum(),
        request=inputs.request,
        split=split_name,
        verdict=verdict.answer,
        reason=reason,
        findings=msgspec.structs.replace(
            findings, word_attention=word_attention, train_overlap=overlaps
        ),
        not_run=not_run,
    )


def _count_overlaps(inputs: AnalysisInputs, training_splits: Iterable[Split]) -> dict[str, Overlap]:
    """Checks the analyzed data, and the corpus's other validation and test sets."""
    held_out = inputs.data.get_held_out_splits()
    held_out |= {split.name: split for split in inputs.pooled_splits}
    for name in inputs.corpus.list_split_names():
        if name == "train" or name in held_out:
            continue
        split = read_for_overlap(inputs.corpus, name)
        if split:
            held_out[name] = split
    return count_overlap(held_out, training_splits)


def _analyze_translator(
    inputs: AnalysisInputs, overlaps: dict[str, Overlap], not_run: dict[str, str]
) -> tuple[Findings, list[str]]:
    """Returns the findings and the split's translations, and adds to `not_run`."""
    logger.info("Analyzing: scores")
    translator = Translator(inputs.trained)
    evaluation = evaluate_all(translator, inputs.data, inputs.request.scoring, overlaps=overlaps)
    scores = evaluation.results[inputs.split.name]
    translations = evaluation.translations[inputs.split.name]
    not_run["probes"] = "needs a pre-trained model, such as a run's `pretrain` directory"
    if "meteor" not in scores:
        not_run["meteor"] = "needs Java, and the METEOR extra"
    if "mlt_accuracy" not in scores:
        not_run["lexical_accuracy"] = "needs --mlt for this test set"
    if inputs.data.contrastive_pairs is None:
        not_run["contrastive"] = "needs --commute"
    arguments = (inputs, translator, translations)
    findings = Findings(
        scores=scores,
        contrastive=evaluation.results.get(CONTRASTIVE_SPLIT_NAME),
        colors=_run_if_applicable(not_run, "colours", analyze_colors, *arguments),
        entities=_run_if_applicable(not_run, "entities", analyze_entities, *arguments) or {},
        retrieval=_run_if_applicable(not_run, "retrieval", analyze_retrieval, inputs, scores),
        decoder_attention=_run_if_applicable(
            not_run, "decoder_attention", analyze_decoder_attention, inputs
        ),
        wrong_image=_run_if_applicable(not_run, "wrong_picture", analyze_wrong_images, *arguments),
    )
    return findings, translations


def _analyze_pretrained(inputs: AnalysisInputs, not_run: dict[str, str]) -> Findings:
    """Returns the findings of a masked language model, and adds to `not_run`."""
    logger.info("Analyzing: probes")
    split = concatenate_splits([inputs.split, *inputs.pooled_splits])
    probes = run_probes(inputs.trained, split, inputs.train_split)
    not_run["translation"] = "scores and tests of translations need a fine-tuned model"
    if probes.object_words is None:
        not_run["object_words"] = "needs training images with labels"
    return Findings(probes=probes)


def _run_if_applicable[*Arguments, Output](
    not_run: dict[str, str],
    stored_key: str,
    analysis: Callable[[*Arguments], Output],
    *arguments: *Arguments,
) -> Output | None:
    """Returns the analysis's result, or None after adding the reason to `not_run`."""
    try:
        return analysis(*arguments)
    except NotApplicableError as error:
        not_run[stored_key] = str(error)
        return None
