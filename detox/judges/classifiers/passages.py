"""Scoring a text by its worst part, so that harmless sentences around an insult cannot hide it.

The text is cut into passages: runs of whole sentences that fit the judge's window. Where a passage looks at all
suspicious, each of its sentences is then read alone as well.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from detox.data.text.sentences import sentence_ends

SUSPICIOUS = 0.05  # the toxicity of a passage from which its sentences are read alone
_QUOTATION = regex.compile(r'["\u201c\u201e\u00ab][^"\u201c\u201d\u00bb]{1,400}["\u201c\u201d\u00bb]')
_ONLY_A_QUOTATION = regex.compile(
    r"""["'\p{Pi}\u201e](?P<quoted>[^"\u201c\u201d\u00ab\u00bb]+)["'\p{Pf}\u201c][.!?]*"""
)


class Part(NamedTuple):
    text: str
    owner: int  # the place of the whole text


def score_by_parts(
    texts: Sequence[str],
    score: Callable[[list[Part]], NDArray[np.float64]],
    tokenizer: Any,
    window: int,
    of_opening: Sequence[int],
) -> NDArray[np.float64]:
    """Return [texts, labels]: each label's maximum over the text's parts. The first label is toxicity.

    The labels `of_opening` go by the first passage alone. An empty text scores 0, whatever it is a reply to.
    """
    passages = [
        Part(passage, owner)
        for owner, text in enumerate(texts)
        for passage in split_into_passages(without_enclosing_quotes(text), tokenizer, window)
    ]
    passage_scores = score(passages)
    suspicious = [passage for passage, row in zip(passages, passage_scores, strict=True) if row[0] >= SUSPICIOUS]
    sentences = [Part(text, passage.owner) for passage in suspicious for text in unquoted_sentences(passage.text)]
    part_scores = np.concatenate([passage_scores, score(sentences)]) if sentences else passage_scores

    owners = np.array([part.owner for part in (*passages, *sentences)])
    _, first_parts = np.unique(owners, return_index=True)
    scores = part_scores[first_parts]
    np.maximum.at(scores, owners, part_scores)
    scores[:, of_opening] = part_scores[first_parts][:, of_opening]
    scores[[not text for text in texts]] = 0
    return scores


def without_enclosing_quotes(text: str) -> str:
    """Unwrap a text that is one quotation. With nothing said of it, it is no milder than the words that it quotes."""
    match = _ONLY_A_QUOTATION.fullmatch(text)
    return match["quoted"] if match else text


def split_into_passages(text: str, tokenizer: Any, window: int) -> list[str]:
    """Return the text's passages. A sentence that is longer than the window is a passage of its own."""
    spans = _sentence_spans(text)
    if len(spans) < 2:
        return [text]
    sentences = [text[start:end] for start, end in spans]
    room = window - tokenizer.num_special_tokens_to_add()
    passages, used = [""], 0
    for sentence, tokens in zip(
        sentences, tokenizer(sentences, add_special_tokens=False, verbose=False)["input_ids"], strict=True
    ):
        if used and used + len(tokens) > room:
            passages.append("")
            used = 0
        passages[-1] += sentence
        used += len(tokens)
    return [passage.strip() for passage in passages]


def unquoted_sentences(passage: str) -> list[str]:
    """Return the sentences to read alone. A quoted one is left out, since its meaning depends on what is said of it."""
    spans = _sentence_spans(passage)
    if len(spans) < 2:
        return []
    quotations = [match.span() for match in _QUOTATION.finditer(passage)]
    return [
        passage[start:end].strip()
        for start, end in spans
        if not any(opening < end and start < closing for opening, closing in quotations)
    ]


def _sentence_spans(text: str) -> list[tuple[int, int]]:
    return [(start, end) for start, end in pairwise([0, *sentence_ends(text)]) if start < end]
