import jax
import numpy as np
import pytest

from vgmt_jax import Translator
from vgmt_jax.data.examples import RaggedTokens, collate
from vgmt_jax.data.records import Batch
from vgmt_jax.errors import UserError
from vgmt_jax.evaluation.contrastive import compute_contrastive_accuracy
from vgmt_jax.main import main
from vgmt_jax.tokenization.tokenizer import EOS, NUM_SPECIAL_TOKENS

GUIDANCE, LENGTH = 3.0, 64
SENTENCE, TRANSLATION = "A dog runs.", "Ein Hund rennt."


@pytest.fixture(scope="module")
def guided(samples):
    return Translator.load(samples / "mmt", beam=1, guidance=GUIDANCE)


@pytest.fixture(scope="module")
def compute_expected(guided, sample_store):
    """Returns the definition: guided log-probabilities [target tokens + 1, vocabulary]."""
    apply = jax.jit(guided.model.apply)
    metadata = guided.metadata

    def collate_one(token_ids, language):
        language_id = metadata.model.languages.index(language)
        tokens = RaggedTokens.from_token_ids([token_ids], language_id)
        return collate([tokens], np.array([[0]]), LENGTH)

    source = collate_one(guided.tokenizer.encode([SENTENCE], metadata.source)[0], metadata.source)

    def compute(target_ids, guidance=GUIDANCE):
        target = collate_one(target_ids, metadata.target)
        multimodal, text = (
            jax.nn.log_softmax(apply(guided.trained.variables, Batch(source, target, regions))[0])
            for regions in (sample_store.lookup(np.array([0])), None)
        )
        log_probs = jax.nn.log_softmax(text + guidance * (multimodal - text))
        return np.array(log_probs)[: len(target_ids) + 1]

    return compute


def select_labels(log_probs, target_ids):
    return log_probs[np.arange(len(log_probs)), [*target_ids, EOS]]


def test_guided_search_follows_guided_distribution(guided, sample_store, compute_expected):
    source_ids = guided.tokenizer.encode([SENTENCE], "en")
    (((token_ids, score),),) = guided._search(source_ids, np.array([0]), sample_store, 1)
    log_probs = compute_expected(token_ids)
    assert token_ids == list(log_probs[:-1, NUM_SPECIAL_TOKENS:].argmax(1) + NUM_SPECIAL_TOKENS)
    assert score == pytest.approx(select_labels(log_probs, token_ids).mean(), rel=1e-4)
    unguided_score = select_labels(compute_expected(token_ids, 1), token_ids).mean()
    assert score != pytest.approx(unguided_score, rel=1e-4)


def test_guided_scores_follow_guided_distribution(guided, sample_store, compute_expected):
    (target_ids,) = guided.tokenizer.encode([TRANSLATION], "de")
    expected = select_labels(compute_expected(target_ids), target_ids)
    inputs = [SENTENCE], [TRANSLATION], sample_store.names[:1], sample_store
    np.testing.assert_allclose(guided.token_log_probs(*inputs)[0].log_probs, expected, atol=1e-4)
    assert guided.score(*inputs) == pytest.approx([expected.mean()], rel=1e-4)


def test_guidance_of_zero_ties_contrastive_pairs_that_differ_in_image(
    guided, mmt_translator, sample_store
):
    def compute_accuracy(translator):
        splits = [
            translator._add_targets(
                translator.make_split([SENTENCE], [name], sample_store), ["Hund"]
            )
            for name in sample_store.names[:2]
        ]
        return compute_contrastive_accuracy(translator, *splits)["contrastive_accuracy"]

    assert compute_accuracy(Translator(guided.trained, guidance=0)) == 50
    assert compute_accuracy(mmt_translator) != 50


def test_guidance_has_no_effect_without_image(guided, mmt_translator):
    actual, expected = (
        translator.score([SENTENCE], [TRANSLATION], missing_images="text_only")
        for translator in (guided, mmt_translator)
    )
    assert actual == expected


@pytest.mark.parametrize("guidance", [-1, float("nan"), float("inf"), "2"])
def test_translator_rejects_invalid_guidance(guided, guidance):
    with pytest.raises(UserError, match="guidance must be a finite number of at least 0"):
        Translator(guided.trained, guidance=guidance)


@pytest.mark.parametrize("command", [["translate"], ["evaluate", "--data=unused"]])
def test_command_rejects_guidance_for_text_only_model(samples, command, capsys):
    assert main([*command, f"--model={samples}/run/model", "--guidance=2"]) == 2
    assert "guidance=2.0 needs a model that takes images" in capsys.readouterr().err
