import numpy as np

from vgmt_jax.data import scenes


def test_format_german_inflects_for_gender_and_case():
    scene = scenes.Scene("tall", "doctor", "sees", "white", "bat", "on the street", True, 1)
    assert scene.format_english() == "A tall doctor sees a white bat on the street."
    assert scene.format_german() == "Eine große Ärztin sieht auf der Straße einen weißen Schläger."
    other = scene._replace(is_woman=False, sense_index=0)
    assert other.format_english() == scene.format_english()
    assert other.format_german() == "Ein großer Arzt sieht auf der Straße eine weiße Fledermaus."


def test_sample_scenes_returns_distinct_captions():
    count = sum(scenes.SPLIT_SIZES.values())
    sampled = scenes.sample_scenes(count, np.random.default_rng(0))
    assert len({scene.format_english() for scene in sampled}) == count
    assert len({scene.format_german() for scene in sampled}) == count


def test_write_corpus_is_determined_by_seed(tmp_path):
    def generate_corpus(name, seed):
        scenes.write_corpus(tmp_path / name, seed, {"train": 5})
        return [
            (tmp_path / name / file).read_bytes()
            for file in ("train.de", "features/shard-00000.bin")
        ]

    assert generate_corpus("a", 1) == generate_corpus("b", 1) != generate_corpus("c", 2)
