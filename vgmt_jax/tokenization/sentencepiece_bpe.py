"""A joint SentencePiece BPE tokenizer for all languages, with VTLM's special token ids."""

import functools
import io
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np
import sentencepiece

from vgmt_jax.errors import UserError
from vgmt_jax.text_files import normalize_text
from vgmt_jax.tokenization.tokenizer import (
    BOS,
    EOS,
    MASK,
    NUM_SPECIAL_TOKENS,
    PAD,
    UNK,
    Spans,
    tabulate_token_splits,
)
from vgmt_jax.tokenization.word_table import WordTable, tabulate_words

_NUM_BYTE_TOKENS = 256  # the fallback for characters that are absent from the training text
_MAX_TRAINER_CHARACTERS = 4192 // 4  # a character has up to 4 bytes
_MEAN_WORD_BYTES, _MAX_WORD_BYTES = 6, 24
_MAX_TRAINER_SENTENCES = 2_000_000  # a larger corpus is sampled at a regular stride
_SPACE_SYMBOL = "\u2581"  # SentencePiece's replacement for a space


def estimate_vocabulary_size(sentences: Sequence[str]) -> int:
    """Returns a size for the corpus: about 5,000 for Multi30k and 50,000 for 3 million pairs."""
    word_count = sum(map(_estimate_word_count, sentences))
    return min(50_000, round(6 * math.sqrt(word_count)))


def _estimate_word_count(sentence: str) -> int:
    """Counts by spaces, or by UTF-8 bytes where a script puts no spaces between words."""
    word_count, byte_count = sentence.count(" ") + 1, len(sentence.encode())
    if byte_count > _MAX_WORD_BYTES * word_count:
        return byte_count // _MEAN_WORD_BYTES
    return word_count


def _split_long_lines(lines: Sequence[str]) -> Iterator[str]:
    """Yields lines in chunks, because SentencePiece's trainer skips any above 4,192 bytes."""
    for line in lines:
        for start in range(0, len(line), _MAX_TRAINER_CHARACTERS):
            yield line[start : start + _MAX_TRAINER_CHARACTERS]


class SentencePieceTokenizer:
    """A `Tokenizer` that is lossless on normalized text. It ignores the `language` arguments."""

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.LoadFromSerializedProto(serialized)

    @classmethod
    def learn(cls, sentences: Sequence[str], size: int = 0) -> Self:
        """Trains a BPE model with byte fallback.

        Args:
            sentences: The normalized training text of all languages.
            size: The maximum vocabulary size; a small corpus may yield fewer tokens. With 0, the
                number of merges is `estimate_vocabulary_size(sentences)`.

        Raises:
            UserError: If `size` is too small for the special tokens, bytes and characters.
        """
        sample = sentences[:: len(sentences) // _MAX_TRAINER_SENTENCES + 1]
        characters = set().union(*sample, " ")
        min_size = NUM_SPECIAL_TOKENS + _NUM_BYTE_TOKENS + len(characters)
        if 0 < size < min_size:
            raise UserError(f"vocabulary_size={size} is too small; this corpus needs {min_size}")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=_split_long_lines(sample),
            model_writer=model,
            model_type="bpe",
            vocab_size=size or min_size + estimate_vocabulary_size(sentences),
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            bos_id=BOS,
            eos_id=EOS,
            pad_id=PAD,
            unk_id=UNK,
            control_symbols=[f"<special{index}>" for index in range(NUM_SPECIAL_TOKENS - UNK - 1)],
            minloglevel=2,
        )
        return cls(model.getvalue())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a SentencePiece model file."""
        try:
            return cls(path.read_bytes())
        except RuntimeError, ValueError:
            raise UserError(f"{path}: corrupt vocabulary") from None

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def get_tokens(self) -> list[str]:
        """Returns the string of every token, indexed by id."""
        return self._processor.id_to_piece(list(range(len(self))))

    def build_split_table(self) -> np.ndarray:
        """Returns the pairs of tokens that spell each token, [vocabulary_size, num_splits, 2]."""
        return tabulate_token_splits(self.get_tokens())

    def build_word_table(self) -> WordTable:
        """Returns which adjacent tokens form one word."""
        return tabulate_words(self.get_tokens(), NUM_SPECIAL_TOKENS, start_prefix=_SPACE_SYMBOL)

    def encode(
        self, sentences: Sequence[str], language: str, masked_spans: Spans | None = None
    ) -> list[list[int]]:
        """Returns each sentence's token ids. See `Tokenizer.encode`."""
        normalized = [normalize_text(sentence) for sentence in sentences]
        token_ids = self._processor.encode(normalized)
        if masked_spans is None:
            return token_ids
        return list(map(self._mask_spans, normalized, token_ids, masked_spans, strict=True))

    def decode(self, ids: Sequence[int], language: str) -> str:
        """Returns the text of `ids`, normalized because byte tokens can encode a line break."""
        return normalize_text(self._processor.decode(list(ids)))

    def find_unseen_characters(self, ids: Sequence[int]) -> str:
        """Returns the characters that `ids` encodes with byte tokens."""
        if self._byte_token_ids.isdisjoint(ids):
            return ""
        byte_ids = [token_id for token_id in ids if token_id in self._byte_token_ids]
        return self._processor.decode(byte_ids)

    def _mask_spans(
        self, sentence: str, token_ids: list[int], spans: Sequence[tuple[int, int]]
    ) -> list[int]:
        """Replaces the tokens that overlap each character span of `sentence` with one `MASK`."""
        # Offsets are in bytes, because a byte token covers only a fraction of a character.
        byte_spans = [
            (len(sentence[:start].encode()), len(sentence[:end].encode())) for start, end in spans
        ]
        masked_ids: list[int] = []
        replaced_spans: set[tuple[int, int]] = set()
        token_end = -1  # SentencePiece prepends a space to the sentence
        for token_id in token_ids:
            surface = self._processor.id_to_piece(token_id).replace(_SPACE_SYMBOL, " ")
            token_start = token_end
            token_end += 1 if token_id in self._byte_token_ids else len(surface.encode())
            # A token that is only a space belongs to the word after it.
            overlap_end = token_end + 1 if surface == " " else token_end
            overlapping_spans = {
                (start, end)
                for start, end in byte_spans
                if start < overlap_end and token_start < end
            }
            if overlapping_spans:
                masked_ids.extend(MASK for _ in overlapping_spans - replaced_spans)
                replaced_spans |= overlapping_spans
            else:
                masked_ids.append(token_id)
        return masked_ids

    @functools.cached_property
    def _byte_token_ids(self) -> frozenset[int]:
        byte_tokens = (f"<0x{byte:02X}>" for byte in range(_NUM_BYTE_TOKENS))
        return frozenset(map(self._processor.piece_to_id, byte_tokens))
