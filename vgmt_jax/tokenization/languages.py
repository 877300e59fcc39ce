"""Language tags, and the scripts in which spaces do not delimit words."""

import functools

import langcodes
import regex

# Conventional file suffixes for the two sides of a corpus. ISO 639-3 assigns them to languages.
_PLACEHOLDER_TAGS = frozenset({"src", "tgt", "trg"})

# One letter with its combining marks, in a script that has no spaces between words. Line break
# class SA is Thai, Lao, Khmer, Myanmar and the Tai scripts. Korean puts spaces between phrases.
UNSEGMENTED_CHARACTER = regex.compile(
    r"[[\p{L}\p{Nl}]&&[\p{Han}\p{Bopomofo}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Yi}"
    r"\p{Line_Break=SA}\p{Tibetan}\p{Javanese}\p{Balinese}]]\p{M}*",
    regex.VERSION1,
)


@functools.cache
def get_base_language(tag: str) -> str:
    """Returns the shortest ISO 639 code of `tag`, without script or region.

    `ZH`, `zh-Hant`, `cmn` and `zho_Hans` all give `zh`. A string that is not a language tag, such
    as `src` or `target`, is returned in lowercase.
    """
    language = _parse_tag(tag)
    if language is None:
        return tag.lower()
    return language.prefer_macrolanguage().language or tag.lower()


@functools.cache
def get_script(tag: str) -> str | None:
    """Returns the ISO 15924 script that `tag` states or implies, or None if it is not a tag."""
    language = _parse_tag(tag)
    return None if language is None else language.maximize().script


def _parse_tag(tag: str) -> langcodes.Language | None:
    if tag.lower() in _PLACEHOLDER_TAGS:
        return None
    try:
        language = langcodes.Language.get(tag)
    except langcodes.LanguageTagError:
        return None
    if language.language is None or not langcodes.tag_is_valid(language.language):
        return None
    return language
