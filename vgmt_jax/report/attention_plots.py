"""Plots words' attention over regions: a heat map over a grid, or the most attended boxes."""

import math
from collections.abc import Sequence

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from vgmt_jax.analysis.word_attention import WordAttention
from vgmt_jax.data.feature_store import make_grid_boxes
from vgmt_jax.report.figures import STYLE, encode_figure

_BOX_COLORS = ("#ffd400", "#00d0ff", "#ff5fa2")  # of the most attended regions, in order
_HEAT_MAP_OPACITY = 0.6
_BOX_TOLERANCE = 0.003  # boxes are stored in 16 bits, and then rounded to 3 digits
_MAX_COLUMNS = 4
_MAX_REGION_TICKS = 25


def select_layer(attention: WordAttention) -> int:
    """Returns the index of the last layer with the most attention on regions, per head."""
    totals = [round(np.sum(layer) / len(layer), 2) for layer in attention.weights]
    return max(range(len(totals)), key=lambda index: (totals[index], index))


@mpl.rc_context(STYLE)
def plot_word_attention(attention: WordAttention, layer: int, image: Image.Image | None) -> str:
    """Plots each head of one layer, for the first word.

    Args:
        attention: The result of the word-attention analysis.
        layer: An index into `attention.weights`.
        image: The image behind the boxes; None for a gray background.

    Returns:
        A `data:` URL.
    """
    weights = np.array(attention.weights[layer])
    names = [f"head {number}" for number in range(1, len(weights) + 1)]
    return _plot_panels(attention, names, weights, image)


@mpl.rc_context(STYLE)
def plot_words(attention: WordAttention, layer: int, image: Image.Image | None) -> str:
    """Plots each word's mean over the heads of one layer. See `plot_word_attention`."""
    names = [attention.word, *(other.word for other in attention.other_words)]
    weights = np.array([attention.weights, *(other.weights for other in attention.other_words)])
    return _plot_panels(attention, names, weights[:, layer].mean(axis=1), image)


def _plot_panels(
    attention: WordAttention, names: Sequence[str], weights: np.ndarray, image: Image.Image | None
) -> str:
    """Plots one panel for each name and row of `weights` [panels, regions]."""
    titles = [
        f"{name}: {row.sum():.0%} on regions" for name, row in zip(names, weights, strict=True)
    ]
    if not np.any(attention.boxes):
        return encode_figure(_draw_matrix(weights, titles, attention.labels), "svg")
    boxes = np.array(attention.boxes)
    num_columns = min(_MAX_COLUMNS, len(weights))
    num_rows = math.ceil(len(weights) / num_columns)
    aspect = image.height / image.width if image else 0.75
    background = image or np.full((1, 1, 3), 0.93)
    figure = Figure(figsize=(2.75 * num_columns, num_rows * (2.75 * aspect + 0.35)))
    for number, (title, panel_weights) in enumerate(zip(titles, weights, strict=True), 1):
        axes = figure.add_subplot(num_rows, num_columns, number)
        axes.imshow(background, extent=(0, 1, 1, 0), aspect=aspect)
        axes.spines[:].set_visible(False)
        if _is_grid(boxes):
            _draw_heat_map(axes, boxes, panel_weights)
        else:
            _draw_boxes(axes, attention, panel_weights)
        axes.set(title=title, xticks=[], yticks=[], xlim=(0, 1), ylim=(1, 0), aspect=aspect)
    return encode_figure(figure, "jpeg")


def _is_grid(boxes: np.ndarray) -> bool:
    """Returns whether `boxes` [regions, 4] tile a rectangle in a square grid, row by row."""
    side = math.isqrt(len(boxes))
    if side < 2 or side**2 != len(boxes):
        return False
    start, stop = np.tile(boxes[0, :2], 2), np.tile(boxes[-1, 2:], 2)
    return np.allclose(boxes, start + make_grid_boxes(side) * (stop - start), atol=_BOX_TOLERANCE)


def _draw_heat_map(axes: Axes, boxes: np.ndarray, weights: np.ndarray) -> None:
    """Colors a grid's cells from 0 to the largest of `weights`, which it prints."""
    side = math.isqrt(len(weights))
    (ymin, xmin), (ymax, xmax) = boxes[0, :2], boxes[-1, 2:]
    axes.imshow(
        weights.reshape(side, side),
        extent=(xmin, xmax, ymax, ymin),
        cmap="inferno",
        vmin=0,
        alpha=_HEAT_MAP_OPACITY,
        interpolation="nearest",
    )
    background = {"facecolor": "white", "alpha": 0.85, "linewidth": 0, "pad": 2}
    axes.text(0.02, 0.97, f"peak {weights.max():.1%}", fontsize=8, bbox=background)


def _draw_matrix(weights: np.ndarray, titles: Sequence[str], labels: Sequence[str]) -> Figure:
    """Draws `weights` [rows, regions], for a feature store without boxes."""
    num_rows, num_regions = weights.shape
    figure = Figure(figsize=(11, 1.8 + 0.3 * num_rows))
    axes = figure.add_subplot()
    heat_map = axes.imshow(100 * weights, aspect="auto", vmin=0, interpolation="nearest")
    axes.set(title="The feature store has no boxes, so regions are shown by index", xlabel="region")
    axes.set_yticks(range(num_rows), titles)
    indices = range(0, num_regions, math.ceil(num_regions / _MAX_REGION_TICKS))
    region_labels = [f"{index + 1} {labels[index]}".strip() for index in indices]
    axes.set_xticks(indices, region_labels, rotation=90 if any(labels) else 0)
    axes.grid(visible=False)
    figure.colorbar(heat_map, label="attention, %")
    return figure


def _draw_boxes(axes: Axes, attention: WordAttention, weights: np.ndarray) -> None:
    """Draws the most attended regions. Boxes often coincide, so their labels go in a legend."""
    top_regions = np.argsort(-weights)[: len(_BOX_COLORS)]
    boxes, labels = [], []
    for rank, region in enumerate(top_regions):
        ymin, xmin, ymax, xmax = attention.boxes[region]
        box = Rectangle((xmin, ymin), xmax - xmin, ymax - ymin, fill=False)
        box.set(edgecolor=_BOX_COLORS[rank], linewidth=3 - 0.8 * rank, zorder=2 + rank)
        boxes.append(axes.add_patch(box))
        labels.append(f"{attention.labels[region]} {weights[region]:.1%}")
    axes.legend(
        boxes, labels, loc="lower left", fontsize=8, frameon=True, framealpha=0.85, handlelength=1
    )
