import pytest

from vgmt_jax.tokenization.languages import get_base_language, get_script


@pytest.mark.parametrize(
    ("tags", "language", "script"),
    [
        ("zh ZH zh_CN cmn zho chi zho_Hans", "zh", "Hans"),
        ("zh-Hant zh_TW cmn_Hant", "zh", "Hant"),
        ("ja jpn jpn_Jpan ja-JP ja_XX", "ja", "Jpan"),
        ("de DE deu ger de-DE deu_Latn", "de", "Latn"),
        ("en_XX eng", "en", "Latn"),
        ("src SRC", "src", None),
        ("target", "target", None),
        ("cz", "cz", None),
        ("1.en", "1.en", None),
    ],
)
def test_get_base_language_and_get_script_resolve_tags(tags, language, script):
    for tag in tags.split():
        assert (get_base_language(tag), get_script(tag)) == (language, script)
