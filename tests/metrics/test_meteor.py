import gzip
import re
import shutil
import subprocess

import pytest

from vgmt_jax.metrics.meteor import compute_meteor, find_jar
from vgmt_jax.metrics.scores import Scorer

needs_java = pytest.mark.skipif(shutil.which("java") is None, reason="Java is not installed")
HYPOTHESES = ["die hunde ||| laufen schnell", "", "ein wagen steht\tdort ."]
REFERENCES = ["der hund ||| läuft schnell", "zwei männer .", "ein auto steht dort ."]


@pytest.fixture(autouse=True)
def real_jar(monkeypatch):
    monkeypatch.setattr("vgmt_jax.metrics.meteor.find_jar", find_jar.__wrapped__)


def test_meteor_without_java_logs_and_returns_no_score(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("vgmt_jax.metrics.meteor.logger.handlers", [caplog.handler])
    caplog.set_level("INFO", "vgmt_jax")
    assert compute_meteor(HYPOTHESES, [REFERENCES], "de", "") == {}
    assert "Java" in caplog.messages[0]


@pytest.mark.slow
@needs_java
def test_meteor_equals_a_direct_run_of_the_jar(tmp_path):
    (tmp_path / "h").write_text("\n".join(HYPOTHESES) + "\n")
    (tmp_path / "r").write_text("\n".join(REFERENCES) + "\n")
    command = ["java", "-Dfile.encoding=UTF-8", "-jar", find_jar(), "h", "r"]
    command += ["-l", "de", "-m", "exact stem"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.count("Segment ") == 3
    expected = 100 * float(re.search(r"Final score:\s+(\S+)", output)[1])
    assert compute_meteor(HYPOTHESES, [REFERENCES], "de", "") == {
        "meteor": round(expected, 4),
        "meteor_modules": "exact stem",
    }


@pytest.mark.slow
@needs_java
def test_meteor_rises_with_a_paraphrase_table_or_a_second_reference(tmp_path):
    (tmp_path / "table.gz").write_bytes(gzip.compress(b"0.9\nauto\nwagen\n0.9\nwagen\nauto\n"))
    without_table = compute_meteor(HYPOTHESES, [REFERENCES], "de", "")["meteor"]
    with_table = compute_meteor(HYPOTHESES, [REFERENCES], "de", str(tmp_path / "table.gz"))
    assert with_table["meteor"] > without_table
    assert with_table["meteor_modules"] == "exact stem paraphrase"
    assert compute_meteor(["", "", ""], [REFERENCES], "de", "")["meteor"] == 0
    assert compute_meteor(REFERENCES, [HYPOTHESES[::-1], REFERENCES], "de", "")["meteor"] == 100


@pytest.mark.slow
@needs_java
def test_meteor_follows_the_tag_and_the_script():
    scorer = Scorer([["男の人が道を走っている。"]], "ja-JP")
    assert scorer.compute_all(["男の人が道を走っている。"])["meteor"] == 100
    assert 50 < scorer.compute_all(["男の人が道を歩いている。"])["meteor"] < 100
    assert Scorer([REFERENCES], "deu").compute_all(HYPOTHESES)["meteor_modules"] == "exact stem"
