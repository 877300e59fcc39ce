import pytest
import sacrebleu

from vgmt_jax.metrics.scores import Scorer
from vgmt_jax.tokenization import moses

# Tags, sacreBLEU's tokenizer, a reference, and a hypothesis that differs from it in one word.
UNSEGMENTED_CASES = [
    ("zh ZH zh-Hant zh_CN cmn zho yue", "zh", "一个男人在路上跑步。", "一个男人在路上散步。"),
    ("ja jpn jpn_Jpan ja-JP jp", "char", "男の人が道を走っている。", "男の人が道を歩いている。"),
    ("ko kor_Hang", "char", "남자가 길에서 달린다", "여자가 길에서 달린다"),
    ("th tha", "char", "ผู้ชายกำลังวิ่งบนถนน", "ผู้ชายกำลังเดินบนถนน"),
    ("km", "char", "បុរសម្នាក់កំពុងរត់នៅលើផ្លូវ", "បុរសម្នាក់កំពុងដើរនៅលើផ្លូវ"),
    ("lo", "char", "ຜູ້ຊາຍກຳລັງແລ່ນຢູ່ທາງ", "ຜູ້ຊາຍກຳລັງຍ່າງຢູ່ທາງ"),
    ("my", "char", "ယောက်ျားလမ်းပေါ်မှာပြေးနေသည်", "ယောက်ျားလမ်းပေါ်မှာထိုင်နေသည်"),
    ("bo dz", "char", "མི་ཞིག་ལམ་ལ་རྒྱུག་གི་འདུག", "ཁྱི་ཞིག་ལམ་ལ་རྒྱུག་གི་འདུག"),
]


@pytest.mark.parametrize(
    ("tags", "tokenizer", "reference", "hypothesis"),
    UNSEGMENTED_CASES,
    ids=[case[0][:2] for case in UNSEGMENTED_CASES],
)
def test_scorer_gives_unsegmented_text_the_same_score_under_any_tag(
    tags, tokenizer, reference, hypothesis
):
    expected = Scorer([[reference]], "tgt").compute_metrics([hypothesis])
    assert all(40 < score < 100 for score in expected.values())
    sacrebleu_score = sacrebleu.corpus_bleu([hypothesis], [[reference]], tokenize=tokenizer)
    assert expected["bleu"] == round(sacrebleu_score.score, 4)
    for tag in [*tags.split(), "src", "target"]:
        scorer = Scorer([[reference]], tag)
        assert set(scorer.compute_metrics([reference]).values()) == {100}
        assert scorer.compute_metrics([hypothesis]) == expected


@pytest.mark.parametrize(
    ("tag", "reference", "expected"),
    [
        ("deu", "Ein Mann hält ein Schild mit 北京.", ["13a", "moses-de", "moses-de"]),
        ("zh-Hant", "一個男人在跑步。", ["zh", "moses-zh+char", "moses-zh+char"]),
        ("ja", "New York City Marathon 大会", ["char", "moses-ja+char", "moses-ja+char"]),
        ("ja-Latn", "otoko no hito ga hashitte iru", ["13a", "moses-ja", "moses-ja"]),
    ],
)
def test_signature_names_the_tokenizer_of_each_bleu(tag, reference, expected):
    signature = Scorer([[reference]], tag).compute_all([reference])["signature"]
    assert [field[4:] for field in signature.split("|") if field.startswith("tok:")] == expected


def test_tokenized_bleu_ignores_segmentation_of_japanese():
    scorer = Scorer([["男 の 人 が iPhone を 見 て いる 。"]], "ja")
    assert scorer.compute_metrics(["男の人がIPHONEを見ている。"])["bleu_tokenized"] == 100


@pytest.mark.parametrize(
    ("tags", "expected"),
    [("en ENG en_XX en-US", "l 'eau isn 't"), ("fr fra fr-CA fra_Latn", "l' eau isn' t")],
)
def test_moses_rules_apply_under_any_spelling_of_the_tag(tags, expected):
    for tag in tags.split():
        assert moses.tokenize(["L'eau isn't"], tag) == [expected]


@pytest.mark.parametrize(
    ("tag", "sentence"),
    [
        ("hi", "लड़की सड़क पर हँसती है"),
        ("ta", "ஒரு மனிதன் சாலையில் ஓடுகிறான்"),
        ("si", "ශ්\u200dරී ලංකාව"),
        ("fa", "مرد می\u200cدود"),
        ("yo", "ọkùnrin ń sáré lọ́nà"),
        ("tgt", "ਮੁੰਡਾ ਕੁੱਤੇ ਨਾਲ"),
    ],
)
def test_moses_keeps_marks_and_joiners_inside_words(tag, sentence):
    assert moses.tokenize([f"{sentence}!"], tag) == [f"{sentence} !"]


@pytest.mark.parametrize("text", ["がぱヴ", "남자가", "ผู้ชายวิ่ง", "कुत्ते", "நாய்", "ပြေး", "རྒྱུག"])
def test_strip_accents_keeps_vowels_and_voicing_marks(text):
    assert (
        moses.strip_accents(f"{text} größer, žluťoučký, việt") == f"{text} großer, zlutoucky, viet"
    )
