"""A disguised word is read as the plain one, and ordinary text is left as it is."""

# ruff: noqa: RUF001

import pytest

from detox.data.text.disguises import plain_letters, plain_words, undisguised


@pytest.mark.parametrize(
    "disguised",
    [
        "𝐲𝐨𝐮 𝐚𝐫𝐞 𝐚 𝐟𝐨𝐨𝐥",
        "𝔂𝓸𝓾 𝓪𝓻𝓮 𝓪 𝓯𝓸𝓸𝓵",
        "ｙｏｕ　ａｒｅ　ａ　ｆｏｏｌ",
        "ⓨⓞⓤ ⓐⓡⓔ ⓐ ⓕⓞⓞⓛ",
        "🆈🅾🆄 🅰🆁🅴 🅰 🅵🅾🅾🅻",
        "🇾\u200c🇴\u200c🇺 🇦\u200c🇷\u200c🇪 🇦 🇫\u200c🇴\u200c🇴\u200c🇱",
        "ʏᴏᴜ ᴀʀᴇ ᴀ ꜰᴏᴏʟ",
        "ʏᴏᴜ ᴀʀᴇ ᴀ ғᴏᴏʟ",
        "ʸᵒᵘ ᵃʳᵉ ᵃ ᶠᵒᵒˡ",
        "you are a fо\u200bо\u200bl",  # Cyrillic
        "уоu аrе а fооl",  # Cyrillic
        "yοu αre α fοοl",  # Greek
        "you are a f\u200bo\u00ado\u2060l",
        "you are a f\u0336o\u0336o\u0336l\u0336",
    ],
)
def test_disguised_letters_are_read_as_plain_ones(disguised):
    assert plain_letters(disguised) == "you are a fool"


def test_a_look_alike_capital_keeps_its_meaning():
    assert plain_letters("ІDІОТ") == "IDIOT"


@pytest.mark.parametrize(
    "text",
    [
        "Größe, café and São Paulo… ½ of “that” — 5 μg at 10 Ω, E = mc²",
        "Он сказал, что сор и роса уже у нас.",
        "The word сор means litter, and спасибо means thanks.",
        "商店早上九点开门。",
        "می\u200cخواهم",
        "👨\u200d👩\u200d👧 🇩🇪",
    ],
)
def test_accents_signs_and_foreign_words_are_kept(text):
    assert plain_letters(text) == text


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("Y0u 4r3 5uch 4 d0lt, p@l!", "You are such 4 dolt, pal!"),
        ("what a d o l t you are", "what adolt you are"),
        ("you d.o.l.t", "you dolt"),
        ("YOU'RE SUCH A DOLT", "you're such A dolt"),
        ("The Galaxy A55 costs $350, or 3 times 117.", "The Galaxy A55 costs $350, or 3 times 117."),
        ("Booking X7K has seat A55.", "Booking XtK has seat A55."),
        ("Write to a1b@example.com about plan B or C.", "Write to a1b@example.com about plan B or C."),
    ],
)
def test_leetspeak_gaps_and_capitals_are_undone(written, read):
    assert plain_words(written) == read


def test_each_spelling_goes_one_step_further():
    readings = [undisguised("𝐃𝐎𝐋𝐓", spelling) for spelling in ("as_written", "plain_letters", "plain_words")]
    assert readings == ["𝐃𝐎𝐋𝐓", "DOLT", "dolt"]
