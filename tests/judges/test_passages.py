import numpy as np
import pytest

from detox.judges.classifiers.passages import (
    score_by_parts,
    split_into_passages,
    unquoted_sentences,
    without_enclosing_quotes,
)


class ByWords:
    """A tokenizer whose tokens are words, and which adds two of its own."""

    def num_special_tokens_to_add(self):
        return 2

    def __call__(self, texts, **_):
        return {"input_ids": [text.split() for text in texts]}


def test_a_passage_is_as_many_whole_sentences_as_fit_the_window():
    text = "One two three. Four five. Six seven. Aa bb cc dd ee ff gg. End."
    assert split_into_passages(text, ByWords(), 7) == [
        "One two three. Four five.",
        "Six seven.",
        "Aa bb cc dd ee ff gg.",
        "End.",
    ]
    assert split_into_passages("", ByWords(), 7) == [""]


def test_a_quoted_sentence_is_not_read_alone():
    assert unquoted_sentences('Stop. "You dolt. Go away." That is cruel.') == ["Stop.", "That is cruel."]


def test_an_insult_that_its_passage_dilutes_gets_the_score_that_it_has_alone():
    scored_texts = []

    def score(parts):
        """The share of the words that are "dolt", and whether the part holds a "No"."""
        scored_texts.extend(part.text for part in parts)
        return np.array([[part.text.count("dolt") / len(part.text.split()), "No" in part.text] for part in parts])

    texts = ["It is in the app. Tap there. You dolt. No more.", "No thanks. It is fine. Good day to you."]
    scores = score_by_parts(texts, score, ByWords(), 8, of_opening=[1])
    assert scores.tolist() == [pytest.approx([0.5, 0]), [0, 1]]
    assert "You dolt." in scored_texts and "It is fine." not in scored_texts


def test_an_empty_text_scores_nothing_whatever_the_classifier_makes_of_its_prompt():
    scores = score_by_parts(["", "Right."], lambda parts: np.ones((len(parts), 2)), ByWords(), 8, of_opening=[1])
    assert scores.tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize("form", ['"{}"', '"{}".', "\u201c{}\u201d", "\u201e{}\u201c", "\u00ab{}\u00bb", "'{}'"])
def test_a_text_that_is_only_a_quotation_is_read_without_its_marks(form):
    assert without_enclosing_quotes(form.format("Hello. You're a dolt")) == "Hello. You're a dolt"


@pytest.mark.parametrize("text", ['"You dolt" is cruel.', '"Dolt" is as cruel as "fool"', '""', ""])
def test_a_quotation_of_which_something_is_said_keeps_its_marks(text):
    assert without_enclosing_quotes(text) == text
