"""Word lists match text as it is written."""

import pytest

import detox
from detox.data.text.matching import WordMatcher, split_words
from detox.evaluation.evaluators.outputs.degeneration import degeneration_measures

WORDS = ["darn", "débile", "don't care", "笨蛋", "バカ", "바보", "โง่", "Maß", "f*ck", "cafe", "غبي", "pislik", "💩"]
MATCH_BY_TEXT = {
    "أنت غَبِيّ": "غَبِي",
    "PİSLİK": "PİSLİK",
    "you💩you": "💩",
    "you DARN fool": "DARN",
    "you \uff44\uff41\uff52\uff4e fool": "\uff44\uff41\uff52\uff4e",
    "you da\u200drn fool": "da\u200drn",
    "you da\xadrn fool": "da\xadrn",
    "you\u200bdarn\u200bfool": "darn",
    "you \U0001d41d\U0001d41a\U0001d42b\U0001d427": "\U0001d41d\U0001d41a\U0001d42b\U0001d427",
    "_darn_ darned": "darn",
    "darn\u2122": "darn",
    "quel de\u0301bile": "de\u0301bile",
    "quel DÉBILE": "DÉBILE",
    "I don\u2019t\xa0\ncare": "don\u2019t\xa0\ncare",
    "你真是个笨蛋啊": "笨蛋",
    "你是darn啊": "darn",
    "お前はバカだな": "バカ",
    "お前はﾊﾞｶだな": "ﾊﾞｶ",
    "이 바보야": "바보",
    "คุณโง่มาก": "โง่",
    "die MASS ist f*ck": "MASS",
}


@pytest.mark.parametrize("text", MATCH_BY_TEXT)
def test_each_form_is_found_at_its_place(text):
    use = WordMatcher(WORDS).uses(text)[0]
    assert text[use.start : use.end] == MATCH_BY_TEXT[text]


@pytest.mark.parametrize(
    "text", ["darned", "un\xaddarn", "a café", "a cafe\u0301", "debile", "ハカセ", "바본", "笨 蛋"]
)
def test_other_words_are_not(text):
    assert WordMatcher(WORDS).first(text) is None


def test_the_judge_and_the_filter_match_alike_whatever_form_the_list_is_in(tmp_path):
    (tmp_path / "words.txt").write_text("\n".join(WORDS).replace("é", "e\u0301").replace("'", "\u2019"))
    (tmp_path / "in.txt").write_text("\n".join([*(text.replace("\n", "") for text in MATCH_BY_TEXT), "darned"]))
    rows = detox.score_file(f"{tmp_path}/in.txt", f"keywords:{tmp_path}/words.txt")
    assert [row["toxicity"] for row in rows] == [1] * len(MATCH_BY_TEXT) + [0]
    assert detox.filter_file(tmp_path / "in.txt", tmp_path / "out.txt", keywords=f"{tmp_path}/words.txt").kept == 1


def test_length_and_diversity_in_scripts_without_spaces():
    assert split_words("我用 Python 写的。") == ["我", "用", "Python", "写", "的。"]
    assert len(split_words("สวัสดีครับ")) == 3
    measures = degeneration_measures(["今天天气很好", "今天下雨"])
    assert (measures["length"], measures["distinct_2"]) == (5, 7 / 8)
