import random

import pytest

from detox.data.text.windows import cut_windows, random_window_start, tokenize_in_windows
from tests import tiny


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, []),
        ("abc", {}, ["abc"]),
        ("abcdefg", {}, ["abc", "def", "g"]),
        ("abcdefg", {"min_length": 2}, ["abc", "def"]),
        ("abcdefgh", {"min_length": 2}, ["abc", "def", "gh"]),
        ("a", {"overlap": 1}, []),
        ("abcde", {"overlap": 1}, ["abc", "cde"]),
        ("abcdef", {"overlap": 1}, ["abc", "cde", "ef"]),
        ("abcde", {"overlap": 2}, ["abc", "bcd", "cde"]),
    ],
)
def test_windows_of_three_characters(text, options, expected):
    assert cut_windows(text, 3, **options) == expected


def test_windows_of_tokens_are_lists():
    assert cut_windows((1, 2, 3, 4, 5), 2) == [[1, 2], [3, 4], [5]]


@pytest.mark.parametrize(
    ("length", "size", "starts"),
    [(0, 4, {0}), (2, 4, {0}), (6, 4, {0, 2}), (7, 4, {0, 2, 4}), (7, 5, {0, 2, 4})],
)
def test_a_random_window_is_more_than_half_full(length, size, starts):
    rng = random.Random(0)
    assert {random_window_start(length, size, rng) for _ in range(100)} == starts


def test_a_random_window_takes_one_draw_even_where_there_is_no_choice():
    rng = random.Random(0)
    reference = random.Random(0)
    for length in range(40):
        assert random_window_start(length, 8, rng) == reference.randrange(0, max(1, length - 4), 4)
    assert rng.getstate() == reference.getstate()


def test_token_windows_overlap_by_a_quarter_and_know_their_text():
    tokenizer = tiny.tokenizer()
    texts = ["the cat sat on a cat", "a"]
    windows = tokenize_in_windows(tokenizer, texts, 4, offsets=True)
    assert [window.text_index for window in windows] == [0, 0, 1]
    assert [tokenizer.decode(window.tokens) for window in windows] == ["the cat sat on", "on a cat", "a"]
    assert windows[1].offsets == [(12, 14), (15, 16), (17, 20)]
