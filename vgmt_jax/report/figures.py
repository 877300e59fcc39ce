"""The Matplotlib style of the report's figures, and their encoding as `data:` URLs."""

import base64
import io
from typing import Any, Literal

from matplotlib.figure import Figure

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a run's name may contain dollar signs
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
_COLORS = ("#555555", "#0072b2", "#009e73", "#e69f00", "#d55e00", "#cc79a7", "#56b4e9")  # Okabe-Ito


def get_run_color(run_index: int) -> str:
    """Returns the color that identifies a run throughout the page."""
    return _COLORS[run_index % len(_COLORS)]


def make_data_url(content: bytes, image_subtype: str) -> str:
    """Embeds an image file whose media type is `image/<image_subtype>`."""
    return f"data:image/{image_subtype};base64,{base64.b64encode(content).decode()}"


def encode_figure(figure: Figure, image_format: Literal["svg", "jpeg"]) -> str:
    """Renders a figure as a `data:` URL."""
    content = io.BytesIO()
    figure.savefig(content, format=image_format, dpi=150)
    return make_data_url(content.getvalue(), "svg+xml" if image_format == "svg" else image_format)
