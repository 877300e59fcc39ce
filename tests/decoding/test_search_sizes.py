import pytest

from tests import tiny
from vgmt_jax.decoding import search_sizes
from vgmt_jax.decoding.batching import make_inference_examples
from vgmt_jax.decoding.search import Search
from vgmt_jax.models.architectures import build_model
from vgmt_jax.models.spec import ModelSpec, TransformerSettings
from vgmt_jax.ops.matmul import cast_params
from vgmt_jax.settings import SearchSettings


def test_search_with_accelerator_sizes_equals_search_with_cpu_sizes(monkeypatch):
    model, variables = tiny.build_tiny_model("nmt")
    examples = make_inference_examples([[tiny.make_sentences(20, tiny.ENGLISH)]], None)
    search = Search((model,), SearchSettings(beam=2), tiny.GERMAN)
    expected = search.run([variables], examples, None)
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    monkeypatch.setattr(search_sizes, "_MAX_SLOTS", 8)
    actual = search.run([variables], examples, None)
    assert [best.token_ids for (best,) in actual] == [best.token_ids for (best,) in expected]
    assert [best.score for (best,) in actual] == pytest.approx([best.score for (best,) in expected])
    rounded = search.run([cast_params(variables, "bfloat16")], examples, None)
    expected_scores = [best.score for (best,) in expected]
    assert [best.score for (best,) in rounded] == pytest.approx(expected_scores, rel=0.05)


@pytest.mark.parametrize("beam", [1, 5, 100])
def test_compute_capacity_keeps_accelerator_cache_within_two_gibibytes(monkeypatch, beam):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    settings = TransformerSettings(width=512, layers=6, heads=8)
    model = build_model(ModelSpec("nmt", settings, 50_000, ("de", "en", "img")))
    for length in search_sizes.get_padded_lengths(beam)[:3]:
        capacity = search_sizes.compute_capacity([model], beam, int(length))
        assert capacity.cache_size > capacity.max_length
        assert 0 < capacity.slot_count * capacity.cache_size * 2 * 6 * 512 * 4 <= 2**31
