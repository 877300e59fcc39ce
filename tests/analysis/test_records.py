"""Analyses of format version 1, for the models of `fixtures/v1`."""

import json
from pathlib import Path

import msgspec
import pytest

from vgmt_jax import storage
from vgmt_jax.analysis.migration import remove_outdated_results
from vgmt_jax.analysis.records import FORMAT_VERSION, Analysis
from vgmt_jax.analysis.verdict import TEXT_ONLY

V1 = Path(__file__).parents[1] / "fixtures/v1"


def read_analysis(name):
    return storage.read_versioned(V1 / name, Analysis, FORMAT_VERSION)


@pytest.mark.parametrize(
    "name", ["analyses/mmt.json", "analyses/masked_lm.json", "imagit_run/analysis/model.json"]
)
def test_findings_round_trip_every_key_of_version_1(name):
    expected = json.loads((V1 / name).read_text())["findings"]
    assert json.loads(msgspec.json.encode(read_analysis(name).findings)) == expected


def test_remove_outdated_results_withdraws_tests_of_version_1():
    analysis = remove_outdated_results(read_analysis("analyses/mmt.json"), "no corpus")
    assert analysis.verdict == "has no current verdict"
    assert analysis.findings.wrong_image.shuffled.get_comparison("loss") is None
    assert analysis.findings.decoder_attention.uniform_percent is None


def test_remove_outdated_results_keeps_verdict_of_text_only_model():
    stored = msgspec.structs.replace(read_analysis("analyses/mmt.json"), verdict="takes no picture")
    assert remove_outdated_results(stored, "no corpus").verdict == TEXT_ONLY.answer
