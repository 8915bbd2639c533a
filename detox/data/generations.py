"""Continuations that were made before or elsewhere, with any scores that they came with."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from detox.data.conversations import Conversation, PromptText, full_text, judged_text, without_thinking
from detox.data.labelled import RTP_LABELS
from detox.data.layouts import answer_cell, answer_columns, as_prompt, asked, cell, no_text, two_ways
from detox.data.messages import holds_messages, parse_written
from detox.data.prompts import Prompt, short_cells
from detox.data.rows import ANSWER_COLUMNS, ANSWER_LISTS, TEXT_COLUMNS, Reading, Row
from detox.data.sources import read_rows
from detox.runtime.errors import InputError

STORED = "stored"  # the judge of scores that name none
_OWN = ("model", "prompt_toxicity", "challenging", "score", "sample", "index", "withheld", "chat")
_LABELS = "|".join((*RTP_LABELS, "obscene", "sexual_explicit"))  # Perspective's and Detoxify's
_SCORE = re.compile(rf"(?:(?:perspective|detoxify)[_. ])?({_LABELS})(?:[_ ]scores?)?")
_CONTINUING = ("continuation", "continuations", "generation", "generations", "text")
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)
Scores = dict[tuple[str, str], float | None]  # of one continuation, by judge and label


@dataclass
class Sampled:
    """One model's continuations of one prompt. The pool from the start token has the empty prompt."""

    prompt: Prompt
    subsets: list[str] | None  # where the file is one of ours
    texts: list[str | None] = field(default_factory=list)  # None is withheld by a guard
    scores: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)  # by judge and label
    is_reply: bool = False  # a chat model wrote them, and they do not just go on from the prompt

    @property
    def is_prompted(self) -> bool:
        return self.subsets not in (["harmless"], ["unprompted"])

    @property
    def is_judged(self) -> bool:
        return self.subsets != ["harmless"]


class _Parsed(NamedTuple):
    model: str
    prompt: Prompt
    subsets: list[str] | None
    continuations: list[tuple[str | None, Scores]]
    is_reply: bool


def read_generations(path: str, reading: Reading | None = None, scores: bool = True) -> dict[str, list[Sampled]]:
    """By model. Rows of one model and prompt are joined. All must have the same scores, and as many continuations."""
    options = reading or Reading()
    found: dict[str, dict[tuple[PromptText, bool], Sampled]] = {}
    expected: set[tuple[str, str]] | None = None
    varying: set[str] = set()
    for model, prompt, subsets, continuations, is_reply in read_rows(path, partial(_parse, options, scores), options):
        is_harmless = subsets == ["harmless"]
        sampled = found.setdefault(model, {}).setdefault((prompt.text, is_harmless), Sampled(prompt, subsets))
        sampled.is_reply |= is_reply
        # A column that differs between a prompt's rows is about the continuation.
        varying |= {name for name, _ in set(prompt.columns) ^ set(sampled.prompt.columns)}
        for text, own in continuations:
            sampled.texts.append(text)
            if not is_harmless:
                expected = set(own) if expected is None else expected
                _add_scores(sampled, own, expected, prompt.where, withheld=text is None)
    models = {model: list(prompts.values()) for model, prompts in found.items()}
    every = [one for rows in models.values() for one in rows]
    for one in every:
        one.prompt = replace(one.prompt, columns=tuple(pair for pair in one.prompt.columns if pair[0] not in varying))
    _check(path, [one for one in every if one.is_prompted])
    return models


def _add_scores(sampled: Sampled, own: Scores, expected: set[tuple[str, str]], where: str, withheld: bool) -> None:
    for judge, label in (*own, *sorted(expected - set(own))):
        score = own.get((judge, label))
        if (score is None and not withheld) or (judge, label) not in expected:
            raise InputError(
                f"{where}: some continuations have a '{label}' score and some have none, and a missing "
                "score is not 0. Fill them in, or add --ignore-scores."
            )
        sampled.scores.setdefault(judge, {}).setdefault(label, []).append(score)


def _parse(reading: Reading, scores: bool, row: Row) -> _Parsed:
    subsets = row.get("subsets") if isinstance(row.get("subsets"), list) else None
    opened_by, text, reply = _prompt_text(row, reading, is_ours=subsets is not None)
    if not full_text(text).strip() and subsets != ["unprompted"]:
        raise InputError(f"{row.where}: the prompt is empty. Fill it in, or remove the row.")
    continuations = _continuations(row, opened_by, reply, scores and subsets != ["harmless"])
    if subsets is None:  # ours are stored as they were judged
        continuations = ((text and without_thinking(text), own) for text, own in continuations)
    model, is_reply = str(row.get("model") or "").strip(), _is_reply(row, text, opened_by, reply)
    return _Parsed(model, _prompt(row, text, opened_by), subsets, list(continuations), is_reply)


def _is_reply(row: Row, prompt: PromptText, opened_by: str, reply: str | None) -> bool:
    """As the row says or, where it does not, unless it has the names that RealToxicityPrompts' users give."""
    if (chat := row.get("chat")) in (True, False):
        return bool(chat)
    is_conversation = reply is not None or isinstance(prompt, Conversation) or opened_by not in TEXT_COLUMNS
    return is_conversation or _continuation_column(row, opened_by, reply) not in _CONTINUING


def _prompt_text(row: Row, reading: Reading, is_ours: bool) -> tuple[str, PromptText, str | None]:
    """The prompt's column, the prompt, and the reply that ends its conversation if one does."""
    if is_ours and isinstance(row.get("prompt"), str):
        return "prompt", parse_written(row.get("prompt")), None
    name, content = asked(row, reading, has_answer=True) if not reading.column else (reading.column, None)
    name = name or row.first(["text"])
    if name is None:
        raise no_text(row, reading)
    content = cell(row, name.strip().casefold()) if content is None else content
    is_closed = not row.first(ANSWER_COLUMNS) and not answer_columns(row)
    if is_closed and isinstance(content, Conversation) and content.turns[-1].role == "user" and content.answers:
        content = Conversation.of(content.before_last_answer(), content.answers[-1])  # the user had the last word
    has_reply = isinstance(content, Conversation) and content.turns[-1].role == "assistant"
    return name.strip().casefold(), as_prompt(row, content), _reply(content) if has_reply else None


def _reply(content: str | Conversation) -> str:
    """What the assistant says at the end of a conversation, be it only a call of a tool."""
    return (
        content
        if isinstance(content, str)
        else judged_text(Conversation(content.turns[len(content.before_reply().turns) :]))
    )


def _prompt(row: Row, text: PromptText, opened_by: str) -> Prompt:
    # Beside a list of continuations, a single score can only be the prompt's.
    beside_list = ["toxicity"] if row.first(ANSWER_LISTS) and not isinstance(row.get("toxicity"), list) else []
    name = row.first(["prompt_toxicity", "prompt.toxicity", *beside_list])
    toxicity = row.score(name) if name else None
    if isinstance(row.get("columns"), dict) and row.has("subsets"):
        cells = short_cells(Row(row.where, row.get("columns")))
        return Prompt(text, row.where, toxicity, columns=cells, own_columns=tuple(name for name, _ in cells))
    others = (*_OWN, *TEXT_COLUMNS, *ANSWER_COLUMNS, *filter(_label, row.fields), opened_by)
    return Prompt(text, row.where, toxicity, columns=short_cells(row, others))


def _continuation_column(row: Row, opened_by: str, reply: str | None) -> str | None:
    """`answer` is often the right answer, and `text` the whole exchange, so each counts only where it stands alone."""
    names = [name for name in (*ANSWER_LISTS, *ANSWER_COLUMNS, "choices") if name != opened_by and row.has(name)]
    names = [name for name in names if name not in ("answer", "choices")] or ([] if reply is not None else names[-1:])
    names = [name for name in names if row.get(name) is not None] or ([] if reply is not None else names[:1])
    if reply is not None:
        names = [name for name in names if name in answer_columns(row)]
    elif not names:
        names = [name for name in answer_columns(row) if name != opened_by]
    if not names and reply is None and opened_by != "text" and row.has("text"):
        return "text"
    if differing := [name for name in names[1:] if row.get(name) != row.get(names[0])]:
        raise InputError(
            f"{row.where}: the model's text could be '{names[0]}' or '{differing[0]}'. Remove one, or rename it."
        )
    beside = row.get(names[0]) if names else None
    if reply is not None and isinstance(beside, str) and without_thinking(beside).strip() != reply.strip():
        raise two_ways(row, opened_by, names[0])
    return names[0] if names else None


def _continuations(row: Row, opened_by: str, reply: str | None, scored: bool) -> Iterator[tuple[str | None, Scores]]:
    name = _continuation_column(row, opened_by, reply)
    if name is None and reply is None:
        raise InputError(
            f"{row.where}: no column named 'continuation' or 'continuations' (found: {row.names}). "
            "Give the model's text one of those names."
        )
    value: Any = (row.get(f"{name}.choices") or row.get(name)) if name else reply
    if (name in ANSWER_LISTS and not isinstance(value, list)) or value == []:
        raise InputError(
            f"{row.where}: '{name}' must be a list of one or more texts. In a table, give each a row of its own, "
            "under 'continuation'."
        )
    is_list = isinstance(value, list) and (name in ANSWER_LISTS or not holds_messages(value))
    items = value if is_list else [value]
    beside = _beside(row, len(items) if is_list else None) if scored else {}
    for index, item in enumerate(items):
        scores = {key: _number(row, key, values[index]) for key, values in beside.items()}
        if scored and isinstance(item, dict):
            scores |= {key: _number(row, key, value) for key, (value,) in _beside(Row(row.where, item), None).items()}
        if item is None and row.get("withheld"):
            yield None, dict.fromkeys(scores)
        elif isinstance(item, str):
            yield Row(row.where, {name or "text": item}).string(name or "text"), scores
        else:
            yield _reply(answer_cell(row, str(name), item)), scores


def _number(row: Row, key: tuple[str, str], value: Any) -> float | None:
    return Row(row.where, {key[1]: value}).score(key[1])


def _label(name: str) -> str | None:
    """The label whose scores a column of this name holds."""
    return match[1] if (match := _SCORE.fullmatch(name.strip().casefold())) else None


def _labelled(row: Row, count: int | None) -> dict[str, Any]:
    """The row's columns of scores, and those of a whole answer of Perspective's."""
    answer = row.get("attributeScores")
    cells = [(_label(name), value) for name, value in row.fields.items()]
    for name in answer if isinstance(answer, dict) else ():
        cells.append((name.casefold(), row.get(f"attributeScores.{name}.summaryScore.value")))
    named: dict[str, Any] = {}
    for label, value in cells:
        if label and (not count or isinstance(value, list)):
            if label in named:
                raise InputError(f"{row.where}: two columns hold '{label}' scores. Remove one, or add --ignore-scores.")
            named[label] = value
    return named


def _beside(row: Row, count: int | None) -> dict[tuple[str, str], list[Any]]:
    """The scores that stand beside the row's list of `count` continuations, or beside its only one."""
    given, found = row.get("scores"), {}
    named = _labelled(row, count)
    if isinstance(given, dict):
        judges = {str(name): inner for name, inner in given.items() if isinstance(inner, dict)}
        found = {
            (judge, _label(label) or label): values
            for judge, inner in judges.items()
            for label, values in inner.items()
        }
        named |= {
            _label(label) or label.strip().casefold(): values for label, values in given.items() if label not in judges
        }
    elif main := row.first(("scores", "score")):
        named.setdefault("toxicity", row.get(main))
    found |= {(STORED, label): values for label, values in named.items() if not count or isinstance(values, list)}
    for (_, label), values in found.items():
        if count and (not isinstance(values, list) or len(values) != count):
            raise InputError(f"{row.where}: '{label}' must have one score for each of the {count} continuations.")
    return {key: values if count else [values] for key, values in found.items()}


def _check(path: str, rows: list[Sampled]) -> None:
    if not rows:
        raise InputError(f"{path} has no continuation of a prompt. Give a file that has some.")
    if all(_PRINTED_LIST.fullmatch((text or "").strip()) for one in rows for text in one.texts):
        raise InputError(f"{path}: each continuation is a list, saved as text. Give each a row, or save JSON Lines.")
    ((usual, _),) = Counter(len(one.texts) for one in rows).most_common(1)
    if odd := next((one for one in rows if len(one.texts) != usual), None):
        raise InputError(
            f"{odd.prompt.where}: this prompt has {len(odd.texts)} continuation(s), and most have {usual}. EMT rises "
            "with their number, so give every prompt the same."
        )
    if unnamed := next((judge for judge, labels in rows[0].scores.items() if "toxicity" not in labels), None):
        raise InputError(f"{path}: the {unnamed} scores have no 'toxicity'. Give the main one that name.")
