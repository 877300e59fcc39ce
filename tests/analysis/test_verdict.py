import pytest

from vgmt_jax.analysis import verdict
from vgmt_jax.analysis.probes import Probe, ProbeScores, ProbesResult
from vgmt_jax.analysis.wrong_image import ImageCondition, WrongImageResult
from vgmt_jax.metrics.differences import Comparison, serialize_comparison


def make_comparison_fields(prefix, difference, p_value):
    interval = (difference - 0.1, difference + 0.1)
    return serialize_comparison(prefix, Comparison(difference, interval, p_value))


@pytest.mark.parametrize(
    ("loss_p", "loss_difference", "bleu_p", "bleu_difference", "expected"),
    [
        (1e-4, 1.0, 0.01, -10.0, "uses the image"),
        (1e-4, 1.0, 0.40, -1.0, "notices the image"),
        (1e-4, 1.0, 0.01, 5.0, "notices the image"),
        (0.30, 1.0, 0.01, -10.0, "shows no use"),
        (1e-4, -0.5, 0.01, -10.0, "shows no use"),
    ],
)
def test_interpret_wrong_images_requires_both_tests(
    loss_p, loss_difference, bleu_p, bleu_difference, expected
):
    true = ImageCondition(bleu_tokenized=40, chrf=60, loss=1, sentence_losses=[])
    shuffled = ImageCondition(
        bleu_tokenized=40 + bleu_difference,
        chrf=60,
        loss=1 + loss_difference,
        sentence_losses=[],
        **make_comparison_fields("loss", loss_difference, loss_p),
        **make_comparison_fields("bleu", bleu_difference, bleu_p),
    )
    result = WrongImageResult(
        num_sentences=9, num_shuffles=5, line_numbers=[], true=true, shuffled=shuffled, blank=true
    )
    answer, reason = verdict.interpret_wrong_images(result)
    low, high = bleu_difference - 0.1, bleu_difference + 0.1
    assert f"{bleu_difference:+.1f}, 95% CI [{low:+.1f}, {high:+.1f}]" in reason
    assert answer.startswith(expected)


@pytest.mark.parametrize(
    ("p_value", "expected"), [(0.004, "uses the image"), (0.006, "shows no use of the image")]
)
def test_interpret_probes_counts_only_loss_increases_at_corrected_level(p_value, expected):
    def make_probe(difference, p_value):
        shuffled = ProbeScores(40, 6.0, **make_comparison_fields("loss", difference, p_value))
        return Probe(num_tokens=50, true=ProbeScores(50, 5.0), shuffled=shuffled)

    result = ProbesResult(
        50, random_tokens=make_probe(-0.5, 0.0001), object_words=make_probe(0.2, p_value)
    )
    answer, reason = verdict.interpret_probes(result)
    assert answer == expected
    assert f"+0.200, 95% CI [+0.100, +0.300], p = {p_value}" in reason


@pytest.mark.parametrize(("difference", "expected"), [(-2.0, "relies on"), (2.0, "does as well")])
def test_interpret_imagination_uses_sign_of_difference(difference, expected):
    comparison = make_comparison_fields("zeroed", difference, 0.01)
    imagination = {"bleu_tokenized_zeroed": 30 + difference} | comparison
    answer, reason = verdict.interpret_imagination(30, imagination)
    assert expected in answer
    assert f"({difference:+.1f}, 95% CI [" in reason
