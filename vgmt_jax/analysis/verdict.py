"""Decides from the analyses' significance tests whether a model uses the image."""

from collections.abc import Sequence
from typing import NamedTuple

from vgmt_jax.analysis.degeneracy import find_degenerate_predictions, find_degenerate_translations
from vgmt_jax.analysis.inputs import AnalysisInputs
from vgmt_jax.analysis.probes import ProbesResult
from vgmt_jax.analysis.records import Findings
from vgmt_jax.analysis.result import Result
from vgmt_jax.analysis.wrong_image import WrongImageResult
from vgmt_jax.evaluation.results import ImaginationScores
from vgmt_jax.metrics.differences import Comparison, format_difference, get_comparison

LOSS_SIGNIFICANCE_LEVEL = 0.01
SCORE_SIGNIFICANCE_LEVEL = 0.05


class Verdict(NamedTuple):
    """`answer` completes the sentence "This model ...", and `reason` gives the evidence."""

    answer: str
    reason: str


TEXT_ONLY = Verdict("takes no image", "Its only input is text.")
UNTESTED = Verdict("was not tested", "The test needs at least two different images.")
_DEGENERATE = "gets no verdict: its output is degenerate"
_USES_IMAGE = "uses the image"
_NO_USE_OF_IMAGE = "shows no use of the image"


def decide_translator_verdict(
    inputs: AnalysisInputs, findings: Findings, translations: Sequence[str]
) -> Verdict:
    """Decides by the wrong-image test, or else by zeroing the imagined features."""
    if findings.wrong_image is None and not inputs.model.imagines:
        return UNTESTED if inputs.sees_images else TEXT_ONLY
    assert findings.scores is not None
    bleu = findings.scores["bleu_tokenized"]
    cause = find_degenerate_translations(translations, inputs.split, bleu)
    if cause:
        return Verdict(_DEGENERATE, cause)
    if findings.wrong_image is not None:
        return interpret_wrong_images(findings.wrong_image)
    return interpret_imagination(bleu, findings.scores["imagination"])


def decide_pretrained_verdict(inputs: AnalysisInputs, findings: Findings) -> Verdict:
    """Decides by the masked-token probes."""
    assert findings.probes is not None
    probe = findings.probes.random_tokens
    if not inputs.has_images or probe is None or probe.shuffled is None:
        return UNTESTED if inputs.sees_images else TEXT_ONLY
    cause = find_degenerate_predictions(probe)
    if cause:
        return Verdict(_DEGENERATE, cause)
    return interpret_probes(findings.probes)


def interpret_wrong_images(result: WrongImageResult) -> Verdict:
    """Tests the loss and BLEU with shuffled images.

    Blank images are ignored: they are usually outside the training distribution, so they can
    affect a model that makes no use of an image's content.
    """
    true, shuffled = result.true, result.shuffled
    bleu, loss = _require_comparison(shuffled, "bleu"), _require_comparison(shuffled, "loss")
    reason = (
        f"With other sentences' images (mean of {result.num_shuffles} shuffles), BLEU goes from "
        f"{true.bleu_tokenized:.1f} to {shuffled.bleu_tokenized:.1f} "
        f"({_describe_comparison(bleu, 1)}) and the loss from {true.loss:.3f} to "
        f"{shuffled.loss:.3f} ({_describe_comparison(loss, 3)}), on "
        f"{result.num_sentences} sentences."
    )
    if loss.p_value >= LOSS_SIGNIFICANCE_LEVEL or loss.difference <= 0:
        return Verdict(_NO_USE_OF_IMAGE, reason)
    if bleu.p_value >= SCORE_SIGNIFICANCE_LEVEL or bleu.difference >= 0:
        return Verdict("notices the image, but translates no better for it", reason)
    return Verdict(_USES_IMAGE, reason)


def interpret_imagination(bleu: float, imagination: ImaginationScores) -> Verdict:
    """Tests whether zeroing the imagined features lowers `bleu`, the normal tokenized BLEU."""
    zeroed = get_comparison(imagination, "zeroed")
    assert zeroed is not None
    reason = (
        f"With its imagined features zeroed, BLEU goes from {bleu:.1f} to "
        f"{imagination['bleu_tokenized_zeroed']:.1f} ({_describe_comparison(zeroed, 1)})."
    )
    if zeroed.p_value < SCORE_SIGNIFICANCE_LEVEL and zeroed.difference < 0:
        return Verdict("takes no image, and relies on what it imagines", reason)
    return Verdict("takes no image, and does as well without what it imagines", reason)


def interpret_probes(result: ProbesResult) -> Verdict:
    """Tests the probe whose loss increase is most significant, with a Bonferroni correction."""
    probes = result.get_probes()

    def get_sort_key(name: str) -> tuple[bool, float, float]:
        loss = _require_comparison(probes[name].shuffled, "loss")
        return loss.difference <= 0, loss.p_value, -loss.difference

    name = min(probes, key=get_sort_key)
    true, shuffled = probes[name].true, probes[name].shuffled
    assert shuffled is not None
    loss = _require_comparison(shuffled, "loss")
    reason = (
        f"With other sentences' images, perplexity in the {name} probe goes from "
        f"{true.perplexity:.2f} to {shuffled.perplexity:.2f} "
        f"(loss {_describe_comparison(loss, 3)})."
    )
    if loss.p_value < LOSS_SIGNIFICANCE_LEVEL / len(probes) and loss.difference > 0:
        return Verdict(_USES_IMAGE, reason)
    return Verdict(_NO_USE_OF_IMAGE, reason)


def _require_comparison(result: Result | None, prefix: str) -> Comparison:
    assert result is not None
    comparison = result.get_comparison(prefix)
    assert comparison is not None
    return comparison


def _describe_comparison(comparison: Comparison, digits: int) -> str:
    difference = format_difference(comparison, digits).replace(" [", ", 95% CI [")
    if comparison.p_value < 0.001:
        return f"{difference}, p < 0.001"
    return f"{difference}, p = {comparison.p_value:.2g}"
