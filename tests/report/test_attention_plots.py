import numpy as np
import pytest

from vgmt_jax.analysis.word_attention import WordAttention, WordWeights
from vgmt_jax.data.feature_store import make_grid_boxes
from vgmt_jax.report import attention_plots


def test_plot_word_attention_draws_heat_map_without_boxes(monkeypatch):
    monkeypatch.setattr(attention_plots, "encode_figure", lambda figure, image_format: figure)
    attention = WordAttention(
        line_number=1,
        source="A dog.",
        word="dog",
        is_masked=False,
        image_name="dog.jpg",
        boxes=[[0, 0, 0, 0]] * 3,
        labels=[""] * 3,
        weights=[[[0.1, 0.0, 0.0], [0.0, 0.0, 0.1]], [[0.1, 0.2, 0.3], [0.5, 0.25, 0.0]]],
    )
    assert attention_plots.select_layer(attention) == 1
    figure = attention_plots.plot_word_attention(attention, 1, None)
    assert figure.axes[0].images[0].get_array().tolist() == [[10, 20, 30], [50, 25, 0]]


def test_plot_words_draws_mean_over_heads_on_cropped_grid(monkeypatch):
    monkeypatch.setattr(attention_plots, "encode_figure", lambda figure, image_format: figure)
    boxes = [0.1, 0.25, 0.1, 0.25] + make_grid_boxes(2) * [0.8, 0.5, 0.8, 0.5]
    attention = WordAttention(
        line_number=1,
        source="A red dog.",
        word="dog",
        is_masked=False,
        image_name="dog.jpg",
        boxes=boxes.tolist(),
        labels=[""] * 4,
        weights=[[[0, 1, 0, 0], [0, 0.5, 0.5, 0]]],
        other_words=[WordWeights("red", [[[0, 0, 0, 0.5], [0, 0, 0, 0]]])],
    )
    dog, red = attention_plots.plot_words(attention, 0, None).axes
    assert dog.images[1].get_array().tolist() == [[0, 0.75], [0.25, 0]]
    assert dog.images[1].get_extent() == pytest.approx([0.25, 0.75, 0.9, 0.1])
    assert red.get_title("left") == "red: 25% on regions"
    assert not attention_plots._is_grid(np.flip(boxes, axis=0)[[0, 2, 1, 3]])
