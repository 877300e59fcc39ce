import json
import shutil

import pytest

from tests import tiny
from tests.loopback import serve
from vgmt_jax.corpus_tools.translate_corpus import translate_corpus, translate_splits
from vgmt_jax.errors import UserError
from vgmt_jax.main import main
from vgmt_jax.text_files import read_aligned, read_lines


def test_translate_splits_resumes_after_last_complete_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr("vgmt_jax.corpus_tools.translate_corpus._CHUNK_SIZE", 2)
    (tmp_path / "train.en").write_text("a\nb\nc\nd\ne\n")
    chunk_starts = []

    def to_uppercase(lines, path, line_numbers):
        chunk_starts.append(line_numbers.start)
        if chunk_starts == [1, 3]:
            raise KeyboardInterrupt
        return [line.upper() for line in lines]

    with pytest.raises(KeyboardInterrupt):
        translate_splits(tmp_path, "en", "de", to_uppercase, "to_uppercase")
    assert not (tmp_path / "train.de").exists()
    translate_splits(tmp_path, "en", "de", to_uppercase, "to_uppercase")
    assert (chunk_starts, read_lines(tmp_path / "train.de")) == ([1, 3, 3, 5], list("ABCDE"))
    (tmp_path / "train.en").write_text("a\nb\nnew\nc\nd\ne\n")
    with pytest.raises(UserError, match="ends at line 5"):
        translate_splits(tmp_path, "en", "de", to_uppercase, "to_uppercase")


def test_translate_splits_removes_only_chunk_files(tmp_path):
    (tmp_path / "train.en").write_text("a\n")
    (tmp_path / ".train-de").mkdir()
    (tmp_path / ".train-de/notes").touch()
    translate_splits(tmp_path, "en", "de", lambda text, *_: text, "copy")
    assert [path.name for path in (tmp_path / ".train-de").iterdir()] == ["notes"]


def test_translate_corpus_matches_run_translations(text_run, corpus, tmp_path):
    shutil.copy(corpus / "test.en", tmp_path)
    assert main(["translate_corpus", f"--data={tmp_path}", f"--model={text_run}/model"]) == 0
    assert read_lines(tmp_path / "test.de") == read_lines(text_run / "translations/test.de")


def test_translate_corpus_accepts_strings_and_returns_written_paths(text_run, corpus, tmp_path):
    shutil.copy(corpus / "test.en", tmp_path)
    arguments = str(tmp_path), f"{text_run}/model"
    with pytest.raises(UserError, match="translates en to de, not source=en to target=fr"):
        translate_corpus(*arguments, target="fr")
    assert translate_corpus(*arguments, target="DE") == [tmp_path / "test.de"]
    assert translate_corpus(*arguments) == []


@pytest.mark.slow
def test_corpus_pipeline_runs_from_urls_to_vtlm_pretraining(real_data, tmp_path):
    (annotations,) = (real_data / "coco/annotations").glob("captions*.json")
    coco, corpus = json.loads(annotations.read_text()), tmp_path / "corpus"
    captions = {row["image_id"]: " ".join(row["caption"].split()) for row in coco["annotations"]}
    with serve(real_data / "coco/val2017") as (base_url, _):
        rows = [f"{captions[row['id']]}\t{base_url}/{row['file_name']}" for row in coco["images"]]
        splits = {"train": [f"Lost.\t{base_url}/lost", *rows[8:]], "val": rows[:8]}
        for split, split_rows in splits.items():
            (tmp_path / "rows.tsv").write_text("\n".join(split_rows))
            flags = [f"--tsv={tmp_path}/rows.tsv", f"--split={split}", "--max_side=192"]
            assert main(["fetch", *flags, f"--output={corpus}", "--allow_private"]) == 0
    flags = [f"--data={corpus}", "--model=google-t5/t5-small", "--beam=1"]
    assert main(["translate_corpus", *flags]) == 0
    pairs = zip(*read_aligned([corpus / "train.en", corpus / "train.de"]), strict=True)
    mentions_cat = [(" cat " in english, "Katze" in german) for english, german in pairs]
    assert set(mentions_cat) == {(True, True), (False, False)}
    assert main(["extract", f"--images={corpus}/images", f"--output={corpus}/features"]) == 0
    assert tiny.run_train("vtlm", corpus, tmp_path / "run", "stages=pretrain") == 0
    stage_record = json.loads((tmp_path / "run/run.json").read_text())["stages"]["pretrain"]
    assert stage_record["examples"] == stage_record["with_picture"] == 42
