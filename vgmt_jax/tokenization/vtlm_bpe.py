"""VTLM's text pipeline, for imported models: Moses, lowercasing, accent removal and BPE.

Its libraries are slow to import, so they are imported on first use.
"""

import functools
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from vgmt_jax.errors import UserError
from vgmt_jax.text_files import normalize_text, read_lines
from vgmt_jax.tokenization.moses import strip_accents
from vgmt_jax.tokenization.tokenizer import (
    MASK,
    NUM_SPECIAL_TOKENS,
    UNK,
    Spans,
    tabulate_token_splits,
)
from vgmt_jax.tokenization.word_table import WordTable, tabulate_words

_CONTINUATION = "@@"  # in the vocabulary, the suffix of a token that does not end its word
_END_OF_WORD = "</w>"  # in BPE codes, the suffix of a token that does


class _VocabularyFile(msgspec.Struct):
    tokens: list[str] = msgspec.field(name="words")  # indexed by id
    counts: list[int]
    codes: list[str]  # `left right count`, in order of rank


class VTLMTokenizer:
    """A `Tokenizer` with the vocabulary of a VTLM checkpoint.

    Attributes:
        counts: Each token's frequency in the training corpus, indexed by id.
        codes: The BPE merges in order of rank, as `left right count`.
    """

    def __init__(self, serialized: bytes) -> None:
        vocabulary = msgspec.json.decode(serialized, type=_VocabularyFile)
        self.serialized = serialized
        self.counts, self.codes = vocabulary.counts, vocabulary.codes
        self._tokens = vocabulary.tokens
        self._token_ids = {
            token: index for index, token in enumerate(self._tokens) if index >= NUM_SPECIAL_TOKENS
        }

    @classmethod
    def from_codes(cls, path: Path, tokens: list[str], counts: Mapping[str, int]) -> Self:
        """Builds a tokenizer from a BPE codes file and a checkpoint's vocabulary.

        Args:
            path: The codes file, in the format of fastBPE or subword-nmt.
            tokens: The string of every token, indexed by id.
            counts: The frequency of each token; 0 for a token that is absent.

        Raises:
            UserError: If the file is malformed, or cannot produce most of `tokens`.
        """
        codes = _read_codes(path)
        if not codes or not _codes_match_tokens(codes, tokens[NUM_SPECIAL_TOKENS:]):
            raise UserError(f"{path}: these BPE codes do not match the checkpoint's vocabulary")
        token_counts = [int(counts.get(token, 0)) for token in tokens]
        return cls(msgspec.json.encode(_VocabularyFile(tokens, token_counts, codes)))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads a JSON vocabulary file."""
        try:
            return cls(path.read_bytes())
        except ValueError:
            raise UserError(f"{path}: corrupt vocabulary") from None

    def __len__(self) -> int:
        return len(self._tokens)

    def get_tokens(self) -> list[str]:
        """Returns the string of every token, indexed by id."""
        return self._tokens

    def build_split_table(self) -> np.ndarray:
        """Returns the pairs of tokens that spell each token, [vocabulary_size, num_splits, 2]."""
        return tabulate_token_splits(self._tokens, _CONTINUATION)

    def build_word_table(self) -> WordTable:
        """Returns which adjacent tokens form one word."""
        return tabulate_words(self._tokens, NUM_SPECIAL_TOKENS, inner_suffix=_CONTINUATION)

    def encode(
        self, sentences: Sequence[str], language: str, masked_spans: Spans | None = None
    ) -> list[list[int]]:
        """Returns each sentence's token ids. See `Tokenizer.encode`."""
        import sacremoses

        normalizer = sacremoses.MosesPunctNormalizer(
            language, pre_replace_unicode_punct=True, post_remove_control_chars=True
        )
        moses_tokenizer = sacremoses.MosesTokenizer(language)

        def encode_text(text: str) -> list[int]:
            text = normalizer.normalize(text + "\n")
            text = moses_tokenizer.tokenize(text, return_str=True, escape=False)
            tokens = self._bpe.segment_tokens(strip_accents(text.lower()).lower().split())
            return [self._token_ids.get(token, UNK) for token in tokens]

        if not masked_spans:
            masked_spans = [()] * len(sentences)
        encoded = []
        for sentence, spans in zip(map(normalize_text, sentences), masked_spans, strict=True):
            token_ids, offset = [], 0
            for start, end in spans:
                token_ids += [*encode_text(sentence[offset:start]), MASK]
                offset = end
            encoded.append(token_ids + encode_text(sentence[offset:]))
        return encoded

    def decode(self, ids: Sequence[int], language: str) -> str:
        """Returns detokenized text. Like the vocabulary, it is lowercase and has no accents."""
        tokens = [self._tokens[token_id] for token_id in ids if token_id >= NUM_SPECIAL_TOKENS]
        words = re.sub(f"{_CONTINUATION}( |$)", "", " ".join(tokens)).split()
        return normalize_text(_get_detokenizer(language).detokenize(words, unescape=False))

    def find_unseen_characters(self, ids: Sequence[int]) -> str:
        """Returns `<unk>` if `ids` contains it, since the characters cannot be recovered."""
        return "<unk>" if UNK in ids else ""

    @functools.cached_property
    def _bpe(self) -> Any:
        from subword_nmt.apply_bpe import BPE

        merges = (" ".join(code.split(" ")[:2]) for code in self.codes)
        codes_file = io.StringIO("\n".join(["#version: 0.2", *merges]))
        return BPE(codes_file, vocab=self._token_ids.keys())


def _read_codes(path: Path) -> list[str]:
    """Returns the merges in a BPE codes file, without its version header."""
    codes = []
    for line_number, line in enumerate(read_lines(path), 1):
        if not line:
            continue
        if not re.fullmatch(r"[^ ]+ [^ ]+( \d+)?", line):
            raise UserError(f"{path}, line {line_number}: not a BPE code, `left right count`")
        if not line.startswith("#version:"):
            codes.append(line)
    return codes


def _codes_match_tokens(codes: Sequence[str], tokens: Sequence[str]) -> bool:
    """Returns whether at least half of `tokens` are single characters or results of a merge."""
    merged_symbols = {"".join(code.split(" ")[:2]) for code in codes}
    unmatched_count = 0
    for token in tokens:
        if token.endswith(_CONTINUATION):
            symbol = token.removesuffix(_CONTINUATION)
        else:
            symbol = token + _END_OF_WORD
        if symbol not in merged_symbols and len(symbol.removesuffix(_END_OF_WORD)) > 1:
            unmatched_count += 1
    return unmatched_count <= len(tokens) / 2


@functools.cache
def _get_detokenizer(language: str) -> Any:
    import sacremoses

    return sacremoses.MosesDetokenizer(language)
