"""Renders the tables, plots and examples of the report as one HTML page."""

import functools
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from PIL import Image

from vgmt_jax import __version__
from vgmt_jax.analysis.word_attention import WordAttention
from vgmt_jax.errors import UserError
from vgmt_jax.features.images import read_image
from vgmt_jax.report import analysis_tables, plots, score_tables
from vgmt_jax.report.attention_plots import plot_word_attention, plot_words, select_layer
from vgmt_jax.report.figures import get_run_color, make_data_url
from vgmt_jax.report.run_scores import collect_scores
from vgmt_jax.report.runs import Run
from vgmt_jax.report.table import format_cell

_THUMBNAIL_MAX_SIDE = 192  # pixels
_PLOT_MAX_SIDE = 512


class _AttentionExample(NamedTuple):
    run_name: str
    attention: WordAttention
    layer_number: int
    heads_url: str
    words_url: str | None


def render_report(
    runs: Sequence[Run], image_directory: Path | None = None, metrics: Iterable[str] = ()
) -> str:
    """Returns the HTML page.

    Args:
        runs: The runs to compare, the baseline first.
        image_directory: The images that the features were extracted from. Without it, the page
            shows their names.
        metrics: Registered metrics to show in addition to the stored ones.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("vgmt_jax.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_cell": format_cell,
        "get_run_color": get_run_color,
        "make_thumbnail_url": functools.partial(_make_thumbnail_url, image_directory),
    }
    return environment.get_template("page.html.jinja").render(
        runs=runs,
        splits=collect_scores(runs, metrics),
        attention_examples=_make_attention_examples(runs, image_directory),
        score_tables=score_tables,
        analysis_tables=analysis_tables,
        plots=plots,
        version=__version__,
    )


def _make_attention_examples(
    runs: Sequence[Run], image_directory: Path | None
) -> list[_AttentionExample]:
    examples = []
    for run in runs:
        for analysis in (run.pretrained_analysis, run.analysis):
            if analysis is None or analysis.findings.word_attention is None:
                continue
            attention = analysis.findings.word_attention
            image = _load_image(image_directory, attention.image_name, _PLOT_MAX_SIDE)
            layer = select_layer(attention)
            heads_url = plot_word_attention(attention, layer, image)
            words_url = plot_words(attention, layer, image) if attention.other_words else None
            examples.append(_AttentionExample(run.name, attention, layer + 1, heads_url, words_url))
    return examples


def _make_thumbnail_url(image_directory: Path | None, name: str) -> str | None:
    image = _load_image(image_directory, name, _THUMBNAIL_MAX_SIDE)
    if image is None:
        return None
    content = io.BytesIO()
    image.save(content, "jpeg", quality=85)
    return make_data_url(content.getvalue(), "jpeg")


def _load_image(image_directory: Path | None, name: str, max_side: int) -> Image.Image | None:
    if image_directory is None:
        return None
    if not (image_directory / name).is_file():
        raise UserError(
            f"{image_directory}: has no image {name}; set --images to the directory that "
            "`vgmt extract` read"
        )
    return Image.fromarray(read_image(image_directory / name, max_side))
