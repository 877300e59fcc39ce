"""Published scores on Multi30k from English, each with the key of its metric."""

from typing import NamedTuple

_TEST_SET_SIZES = {"test_2016_flickr": 1000, "test_2017_flickr": 1000, "test_2017_mscoco": 461}


class PublishedScore(NamedTuple):
    """One system's score on one test set."""

    system: str
    metric: str
    value: float


class _System(NamedTuple):
    name: str
    target: str
    metric: str
    values: tuple[float | None, ...]  # in the order of _TEST_SET_SIZES


_SYSTEMS = (
    _System("Transformer (Long et al. 2021)", "de", "bleu_tokenized", (37.6, 31.7, 27.9)),
    _System("Transformer (Long et al. 2021)", "fr", "bleu_tokenized", (59.0, 51.9, 44.9)),
    _System("ImagiT (Long et al. 2021)", "de", "bleu_tokenized", (38.5, 32.1, 28.7)),
    _System("ImagiT (Long et al. 2021)", "fr", "bleu_tokenized", (59.7, 52.4, 45.3)),
    _System("Transformer-Tiny (Wu et al. 2021)", "de", "bleu_tokenized", (41.02, None, None)),
    _System("Gated fusion (Wu et al. 2021)", "de", "bleu_tokenized", (41.96, None, None)),
    _System("TLM, then NMT (VTLM thesis)", "de", "bleu_unaccented", (41.1, None, None)),
    _System("vTLM, then NMT (VTLM thesis)", "de", "bleu_unaccented", (41.55, None, None)),
    _System("vTLM, then MMT (VTLM thesis)", "de", "bleu_unaccented", (41.8, None, None)),
)


def get_published_scores(
    split_name: str, num_sentences: int, languages: tuple[str, str]
) -> list[PublishedScore]:
    """Returns the published scores for a complete Multi30k test set, and none for any other split.

    Args:
        split_name: The test set's name, such as `test_2016_flickr`.
        num_sentences: The number of sentences that were scored.
        languages: The source and target languages.
    """
    if _TEST_SET_SIZES.get(split_name) != num_sentences:
        return []
    index = list(_TEST_SET_SIZES).index(split_name)
    scores = []
    for system in _SYSTEMS:
        value = system.values[index]
        if languages == ("en", system.target) and value is not None:
            scores.append(PublishedScore(system.name, system.metric, value))
    return scores
