"""Multi30k's preprocessing: lowercasing, and Moses' punctuation normalizer and tokenizer."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import regex

from vgmt_jax.tokenization.languages import get_base_language

# The space that Moses inserts at an apostrophe. It is removed from tokenized input, because a
# second pass would split the apostrophe differently.
_APOSTROPHE_SPACE = {
    "en": re.compile(r"(?<=\w) (?='(s|t|d|m|re|ve|ll|clock)\b)"),
    "fr": re.compile(r"(?<=[^\W\d]') (?=[^\W\d])"),
    "it": re.compile(r"(?<=[^\W\d]') (?=[^\W\d])"),
}

# Moses' table of word characters omits many combining marks and the zero-width joiners, so it
# splits words in Persian, Sinhala or Yoruba. Multi30k's languages keep that table, because their
# published scores use it; all others use the Unicode properties.
_MULTI30K_LANGUAGES = frozenset({"en", "de", "fr", "cs"})
_NON_WORD_CHARACTER = regex.compile(r"([^\p{Alphabetic}\p{M}\p{Nd}\u200c\u200d\s.'`,-])")

# Nonspacing marks on an alphabet's or abjad's letter, or on no letter. In other scripts they are
# vowels, tones or voicing marks, without which the text cannot be read.
_ACCENTS = regex.compile(
    r"(?<=^|[^\p{L}\p{M}]|[\p{Latin}\p{Greek}\p{Cyrillic}\p{Arabic}\p{Hebrew}\p{Common}])\p{Mn}+"
)


def tokenize(sentences: Sequence[str], language: str, *, raw: bool = False) -> list[str]:
    """Lowercases and tokenizes sentences as in Multi30k's `.lc.norm.tok` files, without escapes.

    Args:
        sentences: Raw or already tokenized text. XML escapes are decoded, and tokenized text is
            otherwise unchanged.
        language: A language tag.
        raw: Whether `sentences` are known to be untokenized. If so, escapes and the spaces next
            to apostrophes are treated as literal text.

    Returns:
        Each sentence's tokens, separated by spaces.
    """
    return list(map(create_tokenizer(language, raw=raw), sentences))


def create_tokenizer(language: str, *, raw: bool = False) -> Callable[[str], str]:
    """Returns `tokenize` for one sentence. `language` may be any spelling of a language tag."""
    import sacremoses  # slow to import, and not needed to validate a config

    language = get_base_language(language)
    normalizer = sacremoses.MosesPunctNormalizer(language)
    tokenizer = sacremoses.MosesTokenizer(language)
    if language not in _MULTI30K_LANGUAGES:
        tokenizer.PAD_NOT_ISALNUM = _NON_WORD_CHARACTER, r" \1 "
    unescape = sacremoses.MosesDetokenizer(language).unescape_xml
    apostrophe_space = _APOSTROPHE_SPACE.get(language)

    def tokenize_sentence(sentence: str) -> str:
        sentence = sentence.lower()
        if not raw:
            sentence = unescape(sentence)
            if apostrophe_space:
                sentence = apostrophe_space.sub("", sentence)
        sentence = normalizer.normalize(sentence + "\n")  # one of Moses' rules needs the newline
        return tokenizer.tokenize(sentence, return_str=True, escape=False)

    return tokenize_sentence


def strip_accents(sentence: str) -> str:
    """Removes accents as VTLM does: ä becomes a. ß, kana, Hangul and abugidas are unchanged."""
    decomposed = unicodedata.normalize("NFD", sentence)
    return unicodedata.normalize("NFC", _ACCENTS.sub("", decomposed))


def extract_alphanumerics(text: str) -> str:
    """Returns the lowercased letters, marks and digits of `text`, which tokenization preserves."""
    return "".join(
        character for character in text.lower() if unicodedata.category(character)[0] in "LMN"
    )
