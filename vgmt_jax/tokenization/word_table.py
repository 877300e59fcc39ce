"""Which adjacent tokens form one word, as tables that a device can index by token id."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Prefixes of the Unicode names of the scripts that put no spaces between words.
_UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")


class WordTable(NamedTuple):
    """Adjacent tokens are in one word if the first `joins_next` and the second `joins_previous`.

    All fields are boolean, [vocabulary_size]. Punctuation is in no word, except an inner hyphen. In
    a script without spaces, each token is a word.
    """

    is_alphanumeric: np.ndarray
    joins_previous: np.ndarray
    joins_next: np.ndarray


def tabulate_words(
    tokens: Sequence[str],
    num_special_tokens: int,
    *,
    start_prefix: str = "",
    inner_suffix: str = "",
) -> WordTable:
    """Builds the `WordTable` of a vocabulary that marks word boundaries in one of two ways.

    Args:
        tokens: The string of every token, indexed by id.
        num_special_tokens: The ids below this are in no word.
        start_prefix: The prefix of a token that follows a space, as in SentencePiece.
        inner_suffix: The suffix of a token that does not end its word, such as `@@`.
    """
    table = WordTable(*np.zeros((len(WordTable._fields), len(tokens)), bool))
    for token_id in range(num_special_tokens, len(tokens)):
        token = tokens[token_id]
        text = token.removeprefix(start_prefix).removesuffix(inner_suffix)
        is_alphanumeric = any(unicodedata.category(character)[0] in "LMN" for character in text)
        table.is_alphanumeric[token_id] = is_alphanumeric
        if is_alphanumeric or text in ("", "-"):  # a lone space belongs to the word after it
            is_spaced = not any(unicodedata.name(c, "").startswith(_UNSPACED_SCRIPTS) for c in text)
            is_word_start = bool(start_prefix) and token.startswith(start_prefix)
            table.joins_previous[token_id] = is_spaced and not is_word_start
            table.joins_next[token_id] = is_spaced and token.endswith(inner_suffix)
    return table
