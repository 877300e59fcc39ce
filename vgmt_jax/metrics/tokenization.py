"""Selects the tokenization of a test set from its language tag and its references' script."""

import functools
from collections.abc import Sequence

import regex

from vgmt_jax.tokenization import moses
from vgmt_jax.tokenization.languages import UNSEGMENTED_CHARACTER, get_base_language, get_script

_CHINESE_SCRIPTS = frozenset({"Hans", "Hant", "Hani"})
_OTHER_UNSEGMENTED_SCRIPTS = frozenset(
    {"Jpan", "Hira", "Kana", "Kore", "Hang", "Thai", "Laoo", "Khmr", "Mymr", "Tibt"}
)
_HAN_CHARACTER = regex.compile(r"\p{Han}")
_WORD = regex.compile(r"\p{L}[\p{L}\p{M}]*")


class ScoringTokenizer:
    """The tokenization that all metrics share on one test set.

    Hypotheses have no influence on it, so all systems are scored alike. It uses no dictionary and
    no optional package, so a score is the same on every installation.

    Attributes:
        tag: The language tag as given.
        language: Its base language, such as `zh`.
        sacrebleu_name: The sacreBLEU tokenizer for raw text: `13a`, `zh` or `char`.
        is_character_level: Whether the script has no word spaces, so characters are tokens.
        name: What `tokenize` does, such as `moses-de` or `moses-ja+char`.
    """

    def __init__(self, tag: str, references: Sequence[Sequence[str]]) -> None:
        self.tag, self.language = tag, get_base_language(tag)
        self.sacrebleu_name = _select_sacrebleu_tokenizer(tag, references)
        self.is_character_level = self.sacrebleu_name != "13a"
        self.name = f"moses-{self.language}{'+char' if self.is_character_level else ''}"
        self._tokenize_words = functools.cache(moses.create_tokenizer(tag))

    def tokenize(self, sentence: str) -> str:
        """Returns the lowercase tokens of `sentence`, separated by spaces."""
        return self.split_characters(self._tokenize_words(sentence))

    def split_characters(self, text: str) -> str:
        """Makes each unsegmented character a token, if the test set is in such a script."""
        if not self.is_character_level:
            return text
        return " ".join(UNSEGMENTED_CHARACTER.sub(r" \g<0> ", text).split())


def _select_sacrebleu_tokenizer(tag: str, references: Sequence[Sequence[str]]) -> str:
    character_count = han_count = word_count = 0
    for reference_set in references:
        for sentence in reference_set:
            remainder, count = UNSEGMENTED_CHARACTER.subn(" ", sentence)
            character_count += count
            han_count += len(_HAN_CHARACTER.findall(sentence))
            word_count += len(_WORD.findall(remainder))
    script = get_script(tag)
    if script in _CHINESE_SCRIPTS and han_count > character_count / 2:
        return "zh"
    if script in _OTHER_UNSEGMENTED_SCRIPTS and character_count:
        return "char"
    # The tag implies spaces or is uninformative, so the majority of the tokens decides.
    if character_count <= word_count:
        return "13a"
    return "zh" if han_count > 0.9 * character_count else "char"  # Japanese is over 10% kana
