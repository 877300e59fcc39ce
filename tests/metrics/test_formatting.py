from vgmt_jax.metrics.formatting import format_scores


def test_format_scores_prints_losses_with_four_decimals():
    scores = {"loss": 1.33, "loss_difference": 0.003, "loss_ci95": [-0.001, 0.007]}
    expected = "loss 1.3300  loss_difference +0.0030  loss_ci95 [-0.0010, +0.0070]"
    assert format_scores(scores) == expected


def test_format_scores_appends_margins_and_omits_the_signature():
    scores = {"sentences": 2, "ter": 40.0, "ci95": {"ter": 1.5}, "signature": "TER"}
    assert format_scores(scores) == "sentences 2  ter 40.00 ±1.50"
