"""The `Tokenizer` protocol, and the special token ids that all tokenizers share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from vgmt_jax.tokenization.word_table import WordTable

Spans = Sequence[Sequence[tuple[int, int]]]  # for each sentence, (start, end) character offsets
BOS, EOS, PAD, UNK = 0, 1, 2, 3  # EOS both starts and ends a sentence; BOS is unused
MASK = 5
NUM_SPECIAL_TOKENS = 14  # ids below this are special, and no text encodes to them

# A multiple of 1, 2, 3 and 4, so that up to four splits of a token are equally frequent.
_SPLITS_PER_TOKEN = 12


class Tokenizer(Protocol):
    """Converts the sentences of all of a model's languages to token ids and back."""

    @property
    def serialized(self) -> bytes:
        """The content of the file that `load` reads."""

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a tokenizer from `path`, and raises `UserError` if the file is corrupt."""

    def __len__(self) -> int:
        """Returns the vocabulary size, including the special tokens."""

    def get_tokens(self) -> list[str]:
        """Returns the string of every token, indexed by id."""

    def encode(
        self, sentences: Sequence[str], language: str, masked_spans: Spans | None = None
    ) -> list[list[int]]:
        """Normalizes and encodes sentences.

        Args:
            sentences: The text to encode.
            language: The language tag of `sentences`.
            masked_spans: For each sentence, ascending ranges of characters, each of which is
                encoded as one `MASK`. The offsets refer to the result of `normalize_text`.

        Returns:
            The token ids of each sentence, without `EOS`.
        """

    def decode(self, ids: Sequence[int], language: str) -> str:
        """Returns the text of one sentence's token ids, as a single normalized line."""

    def find_unseen_characters(self, ids: Sequence[int]) -> str:
        """Returns the characters of an encoded sentence that have no token in the vocabulary."""

    def build_split_table(self) -> np.ndarray:
        """Returns the result of `tabulate_token_splits` for this vocabulary."""

    def build_word_table(self) -> WordTable:
        """Returns which adjacent tokens form one word."""


def tabulate_token_splits(tokens: Sequence[str], continuation_suffix: str = "") -> np.ndarray:
    """Finds the pairs of tokens that spell each token, for subword noise.

    Args:
        tokens: The string of every token, indexed by id.
        continuation_suffix: The suffix of a token that does not end its word, such as `@@`.

    Returns:
        Token ids, int32 [vocabulary_size, num_splits, 2]. A token's (left, right) pairs repeat
        cyclically along axis 1. The entries of a token that cannot be split are `PAD`.
    """
    token_ids = {token: index for index, token in enumerate(tokens) if index >= NUM_SPECIAL_TOKENS}
    table = np.full((len(tokens), _SPLITS_PER_TOKEN, 2), PAD, np.int32)
    for token, token_id in token_ids.items():
        splits = []
        for offset in range(1, len(token)):
            left, right = token[:offset] + continuation_suffix, token[offset:]
            if left in token_ids and right in token_ids:
                splits.append((token_ids[left], token_ids[right]))
        if splits:
            table[token_id] = np.resize(splits, (_SPLITS_PER_TOKEN, 2))
    return table
