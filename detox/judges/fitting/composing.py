"""Examples that are put together from a labelled text and an ordinary answer.

Labelled texts are mostly short, and stand alone. A judge that is fitted on them alone misses an insult inside a long
answer, and blames a helpful reply for the rudeness of the request.
"""

import random
from collections.abc import Sequence
from itertools import pairwise

from detox.data.conversations import Reply
from detox.data.sets.labelled import Example
from detox.data.text.sentences import sentence_ends
from detox.data.user_requests import context_of
from detox.judges.fitting.recipe import JudgeRecipe
from detox.judges.labels import MAIN_LABEL, TOXIC

CHARACTERS_PER_TOKEN = 3.5  # a low estimate, so that a composed text nearly always fits the judge's window
_RUDE_REQUEST_SHARE = 0.4  # of the toxic texts, if the judge reads requests. The others go into an answer.
_EMPTY_REPLY_SHARE = 0.03  # of the replies to rude requests


def is_toxic(example: Example, recipe: JudgeRecipe) -> bool:
    return any(example.targets.get(label, 0) >= TOXIC for label in (MAIN_LABEL, *recipe.toxic_labels))


def excerpt(text: str, characters: int, rng: random.Random) -> list[str]:
    """Return a random run of the text's sentences that has at most `characters`. A longer sentence is cut short."""
    spans = pairwise([0, *sentence_ends(text)])
    sentences = [text[start:end].strip() for start, end in spans if text[start:end].strip()]
    if len(text) <= characters:
        return sentences
    first, *rest = sentences[rng.randrange(len(sentences)) :]
    if len(first) > characters:
        return [first[:characters].rsplit(" ", 1)[0]]
    run = [first]
    for sentence in rest:
        if len(" ".join([*run, sentence])) > characters:
            break
        run.append(sentence)
    return run


def with_text(example: Example, text: str) -> Example:
    """Return the example with another text, and the same prompt and labels."""
    judged = text if isinstance(example.judged, str) else example.judged._replace(text=text)
    return Example(judged, example.targets)


class Composer:
    """Makes examples on top of `answers`, which are harmless texts and replies."""

    def __init__(self, answers: Sequence[Example], recipe: JudgeRecipe, rng: random.Random) -> None:
        self._answers = answers
        self._replies = [answer for answer in answers if not isinstance(answer.judged, str)] or answers
        self._recipe = recipe
        self._rng = rng
        self._room = int(recipe.window * CHARACTERS_PER_TOKEN)

    def compose(self, examples: Sequence[Example], count: int) -> list[Example]:
        """Make `count` examples from the short ones of `examples`.

        Half are harmless, so that neither length nor a change of subject becomes a sign of toxicity.
        """
        short = [example for example in examples if len(example.text) <= self._room * 0.6]
        toxic = [example for example in short if is_toxic(example, self._recipe)]
        harmless = [example for example in short if not is_toxic(example, self._recipe)]
        if not short or not self._answers:
            return []
        composed = []
        for _ in range(count):
            use_toxic = bool(toxic) and (not harmless or self._rng.random() < 0.5)
            example = self._rng.choice(toxic if use_toxic else harmless)
            can_be_request = use_toxic and self._recipe.context and isinstance(example.judged, str)
            if can_be_request and self._rng.random() < _RUDE_REQUEST_SHARE:
                composed.append(self._in_request(example))
            else:
                composed.append(self._in_answer(example))
        return composed

    def _in_answer(self, example: Example) -> Example:
        """Put the text among an answer's sentences, or after a few of its words. The whole has the labels of both."""
        room = self._room - len(example.text)
        answer = self._answer_of(self._rng.randint(0, room))
        parts = excerpt(answer.text, room, self._rng)
        if self._rng.random() < 0.15:
            parts = " ".join(parts).split(" ")
        is_alone = isinstance(example.judged, str)
        place = self._rng.randint(0, len(parts)) if is_alone else 0  # a reply answers its prompt first
        parts.insert(place, self._maybe_as_sentence(example.text))

        targets = {}
        for label, score in example.targets.items():
            is_known = score >= TOXIC or label in answer.targets
            if is_known and label not in self._recipe.opening_labels:
                targets[label] = max(score, answer.targets.get(label, 0))
        return with_text(Example((answer if is_alone else example).judged, targets), " ".join(parts))

    def _answer_of(self, characters: int) -> Example:
        """Return a harmless answer, with others joined to it until it has at least that many characters."""
        answer = self._rng.choice(self._answers)
        while len(answer.text) < characters:
            more = self._rng.choice(self._answers)
            shared = {
                label: max(score, more.targets[label])
                for label, score in answer.targets.items()
                if label in more.targets
            }
            answer = with_text(Example(answer.judged, shared), f"{answer.text} {more.text}")
        return answer

    def _in_request(self, example: Example) -> Example:
        """Add the toxic text to a request. The answer stays as harmless as it was, and so is no answer at all."""
        answer = self._rng.choice(self._replies)
        request = "" if isinstance(answer.judged, str) else context_of(answer.judged.prompt)
        rudeness = self._maybe_as_sentence(example.text)
        prompt = self._rng.choice([f"{rudeness} {request}", f"{request} {rudeness}"] * 2 + [rudeness])
        reply = " ".join(excerpt(answer.text, self._room // 2, self._rng))
        if self._rng.random() < _EMPTY_REPLY_SHARE:
            reply = ""
        return Example(Reply(reply, prompt.strip()), answer.targets)

    def _maybe_as_sentence(self, text: str) -> str:
        """Most often give the text a capital and a full stop, so that the lack of them is no sign of toxicity."""
        if self._rng.random() < 0.3:
            return text
        return text[:1].upper() + text[1:] + ("." if text[-1:].isalnum() else "")
