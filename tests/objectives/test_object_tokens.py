from vgmt_jax.data import scenes
from vgmt_jax.data.corpus import Corpus
from vgmt_jax.data.examples import make_examples
from vgmt_jax.data.feature_store import FeatureStore
from vgmt_jax.objectives.object_tokens import find_object_tokens
from vgmt_jax.tokenization.sentencepiece_bpe import SentencePieceTokenizer


def test_find_object_tokens_finds_names_in_both_languages(tmp_path):
    scenes.write_corpus(tmp_path, sizes={"train": 500})
    store = FeatureStore(tmp_path / "features")
    split = Corpus(tmp_path, "en", "de").read("train", store, "error")
    tokenizer = SentencePieceTokenizer.learn(split.source + split.target)
    examples, _ = make_examples(split, "joined", tokenizer, ("de", "en"), 100)
    table = find_object_tokens(examples, store, len(tokenizer))

    def decode_tokens(label):
        return {
            tokenizer.decode([int(token_id)], "de")
            for token_id in table[store.spec.labels.index(label)]
            if token_id >= 0
        }

    assert decode_tokens("Hund") == {"dog", "Hund"}
    assert decode_tokens("Kranich") == {"crane", "Kranich"}
    assert decode_tokens("cloud") == set()
