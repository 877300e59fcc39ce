"""`vgmt analyze` on a fine-tuned and a pre-trained model, by the keys of its JSON output."""

import json

import numpy as np
import pytest

from vgmt_jax import storage
from vgmt_jax.analysis.formatting import format_analysis
from vgmt_jax.analysis.records import FORMAT_VERSION, Analysis
from vgmt_jax.main import main


@pytest.fixture(scope="module")
def output_directory(vtlm_run, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("analyses")
    (directory / "words").write_text("dog\ncat\nbat\ncook\nteacher\npark\nsnow\n")
    flags = [
        f"--data={corpus}",
        f"--features={corpus}/features",
        f"--words={directory}/words",
        "--line=2",
        "--metrics=ter",
    ]
    for name in ("model", "pretrain"):
        paths = [f"--model={vtlm_run / name}", f"--output={directory / name}"]
        assert main(["analyze", *paths, *flags]) == 0
    return directory


@pytest.fixture
def finetuned(output_directory):
    return json.loads((output_directory / "model").read_text())


@pytest.fixture
def pretrained(output_directory):
    return json.loads((output_directory / "pretrain").read_text())


def test_analyze_matches_run_results_with_unaltered_inputs(finetuned, vtlm_run):
    findings = finetuned["findings"]
    expected = json.loads((vtlm_run / "results.json").read_text())["test"]
    assert findings["entities"]["0%"]["bleu_tokenized"] == expected["bleu_tokenized"]
    assert findings["colours"]["hidden_words"] == 12
    wrong_image = findings["wrong_picture"]
    assert wrong_image["true"]["chrf"] == expected["chrf"]
    assert wrong_image["true"]["losses"] != wrong_image["shuffled"]["losses"]
    assert "ter" in findings["scores"]["ci95"]


def test_analyze_gives_signed_differences_over_several_shuffles(finetuned, pretrained):
    result = finetuned["findings"]["wrong_picture"]
    assert result["shuffles"] == 5
    for condition in (result["shuffled"], result["blank"]):
        for prefix, key in (("bleu", "bleu_tokenized"), ("loss", "loss")):
            low, high = condition[f"{prefix}_difference_ci95"]
            difference = condition[f"{prefix}_difference"]
            assert difference == pytest.approx(condition[key] - result["true"][key], abs=2e-4)
            assert low <= difference <= high
    assert "recovered_difference_ci95" in finetuned["findings"]["colours"]
    probe = pretrained["findings"]["probes"]["masked_words"]
    ratio = probe["shuffled"]["perplexity"] / probe["true"]["perplexity"]
    assert probe["shuffled"]["loss_difference"] == pytest.approx(np.log(ratio), abs=1e-3)


def test_analyze_pools_splits_only_in_wrong_image_test(finetuned, vtlm_run, corpus, tmp_path):
    paths = [f"--model={vtlm_run}/model", f"--data={corpus}", f"--features={corpus}/features"]
    assert (
        main(["analyze", *paths, "--split=val", "--pool=test,val", f"--output={tmp_path}/a"]) == 0
    )
    pooled = json.loads((tmp_path / "a").read_text())
    result = pooled["findings"]["wrong_picture"]
    assert (result["sentences"], pooled["findings"]["scores"]["sentences"]) == (8 + 12, 8)
    expected = finetuned["findings"]["wrong_picture"]["true"]["losses"]
    assert result["true"]["losses"][8:] == pytest.approx(expected, abs=2e-4)
    assert "The test pools val and test." in pooled["reason"]


def test_analyze_declines_verdict_for_untrained_model(finetuned):
    assert finetuned["verdict"] == "gets no verdict: its output is degenerate"


def test_analyze_gives_reason_for_each_analysis_not_run(finetuned, pretrained):
    assert finetuned["not_run"]["contrastive"] == "needs --commute"
    assert {"retrieval", "probes"} < set(finetuned["not_run"])
    assert "translation" in pretrained["not_run"]


def test_probes_mask_one_last_word_in_each_language(pretrained):
    probes = pretrained["findings"]["probes"]
    counts = [probes[f"last_word_{side}"]["words"] for side in ("source", "target", "both")]
    assert counts == [12, 12, 24]


def test_word_attention_covers_each_layer_head_and_real_region(finetuned, pretrained, read_split):
    split = read_split("test")
    num_regions = split.store.lookup(split.image_indices[1:2]).mask.sum()
    for analysis in (finetuned, pretrained):
        attention = analysis["findings"]["word_attention"]
        assert attention["picture"] == "test-1"
        assert attention["word"] == split.source[1].split()[-1].rstrip(".")
        assert np.shape(attention["weights"]) == (1, 4, num_regions)
        assert 0 < np.sum(attention["weights"], axis=-1).min() < 1


def test_format_analysis_prints_attribute_names_and_ends_with_verdict(output_directory):
    analysis = storage.read_versioned(output_directory / "model", Analysis, FORMAT_VERSION)
    lines = format_analysis(analysis).splitlines()
    assert "wrong_image: num_sentences 12  num_shuffles 5" in lines
    assert "not run: contrastive (needs --commute)" in lines
    assert lines[-1].startswith("On test, this model gets no verdict")
