import re
import shutil
from pathlib import Path

from tests import tiny
from vgmt_jax import Translator
from vgmt_jax.analysis.degradation import analyze_colors, compute_recovery
from vgmt_jax.analysis.inputs import load_inputs
from vgmt_jax.analysis.request import AnalysisRequest
from vgmt_jax.analysis.word_alignment import align_mentions
from vgmt_jax.data.mentions import find_listed_words


def test_align_mentions_finds_translation_by_cooccurrence(read_split):
    split = read_split("train")
    expected = align_mentions(split, find_listed_words(split.source, {"horse"}), [split])
    words = {word for sentence in expected for forms in sentence.values() for word in forms}
    assert words == {"pferd"}


def test_compute_recovery_requires_exact_word():
    assert compute_recovery(["Ein Pferd.", "Pferde."], [[{"pferd"}], [{"pferd"}]]) == 50


def test_analyze_colors_compares_recovery_with_zeroed_imagination(corpus, monkeypatch):
    translator = Translator.load(Path(__file__).parents[1] / "fixtures/v1/imagit")

    def translate_unless_zeroed(self, split, *, warn):
        is_zeroed = not self.trained.variables["params"]["generator"]["output"]["kernel"].any()
        return ["nichts"] * len(split) if is_zeroed else split.target

    monkeypatch.setattr(Translator, "translate_split", translate_unless_zeroed)
    inputs = load_inputs(translator.trained, AnalysisRequest(str(corpus)))
    result = analyze_colors(inputs, translator, inputs.split.target)
    assert (result.recovered, result.recovered_zeroed, result.zeroed_difference) == (100, 0, -100)
    assert result.zeroed_p_value < 0.01


def test_train_with_masked_colors_ignores_source_colors(text_run, corpus, tmp_path):
    swapped_corpus = shutil.copytree(corpus, tmp_path / "corpus")
    source_path, replacements = swapped_corpus / "train.en", {"red": "blue", "blue": "red"}
    source_path.write_text(
        re.sub(r"\b(red|blue)\b", lambda match: replacements[match[0]], source_path.read_text())
    )
    settings = ("data.degrade.colours=true", f"translation.init={text_run}/model")
    weights = []
    for name, data in {"original": corpus, "swapped": swapped_corpus}.items():
        assert tiny.run_train("transformer", data, tmp_path / name, *settings) == 0
        weights.append((tmp_path / name / "model/weights.safetensors").read_bytes())
    assert weights[0] == weights[1]
