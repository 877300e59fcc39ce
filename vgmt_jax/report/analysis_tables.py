"""The report's tables of analyses. Each has rows for the runs to which its analysis applies."""

from collections.abc import Sequence

from vgmt_jax.metrics.differences import get_comparison
from vgmt_jax.report.runs import Run
from vgmt_jax.report.table import Number, Row, Table, make_comparison_cells

_PROBE_TITLES = {
    "random_tokens": "15% of tokens",
    "last_word_source": "Last word, source",
    "last_word_target": "Last word, target",
    "last_word_both": "Last word, both",
    "object_words": "Object names, both",
}
_TEST_NOTE = (
    "A difference is from the true images, with its 95% interval; p is a two-sided randomization "
    "test over images."
)


def make_wrong_image_table(runs: Sequence[Run]) -> Table:
    """Lists the scores with true, shuffled and blank images."""
    rows: list[Row] = []
    for run in runs:
        result = run.findings.wrong_image
        if result is None:
            continue
        conditions = {"true": result.true, "shuffled": result.shuffled, "blank": result.blank}
        for name, condition in conditions.items():
            bleu, loss = condition.get_comparison("bleu"), condition.get_comparison("loss")
            rows.append(
                {
                    "Run": run.name,
                    "Images": name,
                    "Sentences": result.num_sentences,
                    "BLEU, tokenized": condition.bleu_tokenized,
                    **make_comparison_cells(bleu, "BLEU difference", "p (BLEU)"),
                    "chrF": condition.chrf,
                    "Loss": Number(condition.loss, digits=3),
                    **make_comparison_cells(loss, "Loss difference", "p (loss)", digits=3),
                    "Changed, %": condition.changed_percent,
                }
            )
    note = (
        f"Shuffled is the mean over shuffles. {_TEST_NOTE} "
        "Changed is the percentage of translations that differ."
    )
    return Table.from_rows("Wrong-image test", note, rows)


def make_degradation_table(runs: Sequence[Run]) -> Table:
    """Lists the recovery of masked colors and entities."""
    rows: list[Row] = []
    for run in runs:
        results = {"colors": run.findings.colors} | {
            f"{percent} of entities": result for percent, result in run.findings.entities.items()
        }
        for name, result in results.items():
            if result is None or not result.num_masked_words:
                continue
            rows.append(
                {
                    "Run": run.name,
                    "Masked": name,
                    "Words": result.num_masked_words,
                    "BLEU, tokenized": result.bleu_tokenized,
                    "Recovered, %": result.recovered,
                    "If not masked": result.recovered_unmasked,
                    "True image": result.recovered_true_image,
                    "Wrong image": result.recovered_wrong_image,
                    **make_comparison_cells(result.get_comparison("recovered"), "Difference", "p"),
                    "Imagination zeroed": result.recovered_zeroed,
                    **make_comparison_cells(
                        result.get_comparison("zeroed"), "Zeroed difference", "p (zeroed)"
                    ),
                }
            )
    note = (
        "Source words are replaced by the mask token. A word is recovered if its translation is in "
        f"the output. The image columns count only the sentences that have an image. {_TEST_NOTE}"
    )
    return Table.from_rows("Masked source words", note, rows)


def make_imagination_table(runs: Sequence[Run]) -> Table:
    """Lists retrieval by imagined features, their variation, and BLEU without them."""
    rows = []
    for run in runs:
        scores, retrieval = run.findings.scores, run.findings.retrieval
        if scores is None or "imagination" not in scores:
            continue
        imagination = scores["imagination"]
        row: Row = {
            "Run": run.name,
            "Images": retrieval.num_images if retrieval else None,
            "R@1": retrieval.recall_at_1 if retrieval else None,
            "R@5": retrieval.recall_at_5 if retrieval else None,
            "R@10": retrieval.recall_at_10 if retrieval else None,
            "Chance R@10": retrieval.chance["r@10"] if retrieval else None,
            "Variation, %": imagination["variation"],
            "BLEU, tokenized": scores["bleu_tokenized"],
            "Zeroed": imagination["bleu_tokenized_zeroed"],
            **make_comparison_cells(get_comparison(imagination, "zeroed"), "Difference", "p"),
        }
        rows.append(row)
    note = (
        "Each sentence retrieves its image by the cosine similarity of pooled features. Variation "
        "is the percentage of the imagined features' mean square that differs between sentences. "
        "The difference is in BLEU when they are zeroed, with its 95% interval; p is a two-sided "
        "randomization test."
    )
    return Table.from_rows("Imagined features", note, rows)


def make_probe_table(runs: Sequence[Run]) -> Table:
    """Lists the masked-token probes of the pre-trained models."""
    rows = []
    for run in runs:
        result = run.pretrained_analysis.findings.probes if run.pretrained_analysis else None
        if result is None:
            continue
        for name, probe in result.get_probes().items():
            shuffled = probe.shuffled
            loss = shuffled.get_comparison("loss") if shuffled else None
            row: Row = {
                "Run": run.name,
                "Masked": _PROBE_TITLES[name],
                "Tokens": probe.num_tokens,
                "Accuracy, %": probe.true.accuracy,
                "Accuracy, shuffled": shuffled.accuracy if shuffled else None,
                "Perplexity": Number(probe.true.perplexity, digits=2),
                "Perplexity, shuffled": Number(shuffled.perplexity, digits=2) if shuffled else None,
                **make_comparison_cells(loss, "Loss difference", "p", digits=3),
            }
            rows.append(row)
    note = f"The pre-trained model before fine-tuning, with true and shuffled images. {_TEST_NOTE}"
    return Table.from_rows("Masked-token probes", note, rows)


def make_decoder_attention_table(runs: Sequence[Run]) -> Table:
    """Lists each decoder layer's attention on visual positions."""
    rows = []
    for run in runs:
        result = run.findings.decoder_attention
        if result is None:
            continue
        row: Row = {"Run": run.name, "If uniform": result.uniform_percent}
        for layer_number, percent in enumerate(result.percent_by_layer, 1):
            row[f"Layer {layer_number}"] = percent
        rows.append(row)
    note = "The percentage of the decoder's cross-attention on regions or imagined tokens."
    return Table.from_rows("Decoder attention", note, rows)
