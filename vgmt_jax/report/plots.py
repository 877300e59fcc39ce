"""Plots that compare runs. Each function returns a `data:` URL."""

from collections.abc import Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from vgmt_jax.report.figures import STYLE, encode_figure, get_run_color
from vgmt_jax.report.runs import Run

_MARKERS = "osD^vP"
_MAX_MARKERS = 20  # per curve
_HISTOGRAM_BINS = 40


class _Panel(NamedTuple):
    title: str
    series: list[dict[float, float]]  # for each run, y by x
    is_by_step: bool = False  # otherwise x is the percentage of entities masked


@mpl.rc_context(STYLE)
def plot_curves(runs: Sequence[Run]) -> str | None:
    """Plots learning curves (VTLM thesis, figure 5.5) and entity masking (ImagiT, figure 4).

    Returns None if no run has either.
    """
    validation_series = [dict[float, float](run.validation_bleu.items()) for run in runs]
    loss_series = [dict[float, float](run.training_loss.items()) for run in runs]
    panels = [
        _Panel("Training loss (translation)", loss_series, is_by_step=True),
        _Panel("Validation BLEU", validation_series, is_by_step=True),
        _Panel(
            "BLEU with entities masked", [_get_entity_series(run, "bleu_tokenized") for run in runs]
        ),
        _Panel(
            "Masked entities recovered, %", [_get_entity_series(run, "recovered") for run in runs]
        ),
    ]
    panels = [panel for panel in panels if any(panel.series)]
    if not panels:
        return None
    figure = Figure(figsize=(max(7, min(3.7 * len(panels), 12)), 3.7))
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        axes.set(title=panel.title, xlabel="step" if panel.is_by_step else "entities masked, %")
        for run_index, points in enumerate(panel.series):
            axes.plot(
                list(points),
                list(points.values()),
                color=get_run_color(run_index),
                marker=_MARKERS[run_index % len(_MARKERS)],
                markersize=4.5,
                markevery=len(points) // _MAX_MARKERS + 1,
            )
        if not panel.is_by_step:
            axes.set_xticks(sorted({percent for points in panel.series for percent in points}))
            axes.set_ylim(bottom=0)
    names = [run.name for run in runs]
    figure.legend(figure.axes[0].lines, names, loc="outside lower center", ncols=min(len(runs), 5))
    return encode_figure(figure, "svg")


@mpl.rc_context(STYLE)
def plot_loss_differences(runs: Sequence[Run]) -> str | None:
    """Plots histograms of each sentence's loss increase with shuffled and with blank images.

    Returns None if no run has the wrong-image test.
    """
    run_indices = [index for index, run in enumerate(runs) if run.findings.wrong_image]
    if not run_indices:
        return None
    figure = Figure(figsize=(11, 2.4 * len(run_indices)))
    axes_grid = figure.subplots(len(run_indices), 2, squeeze=False, sharex="row")
    for axes_row, run_index in zip(axes_grid, run_indices, strict=True):
        run = runs[run_index]
        result = run.findings.wrong_image
        assert result is not None
        conditions = {"shuffled": result.shuffled, "blank": result.blank}
        for axes, (name, condition) in zip(axes_row, conditions.items(), strict=True):
            differences = np.subtract(condition.sentence_losses, result.true.sentence_losses)
            axes.hist(differences, _HISTOGRAM_BINS, color=get_run_color(run_index))
            axes.axvline(0, color="black", linewidth=1)
            axes.set(
                title=f"{run.name}, {name} images",
                xlabel="increase in sentence loss",
                ylabel="sentences",
            )
    return encode_figure(figure, "svg")


def _get_entity_series(run: Run, field: str) -> dict[float, float]:
    """Returns a field of the entity-masking results, by the percentage of entities masked."""
    return {
        float(percent.removesuffix("%")): getattr(result, field)
        for percent, result in run.findings.entities.items()
        if getattr(result, field) is not None
    }
