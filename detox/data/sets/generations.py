"""Continuations that were made before or elsewhere, with any scores that they came with."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from detox.data.conversations import Answer, Content, Conversation, PromptText, Turn, answers_in
from detox.data.formats.cells import cell
from detox.data.formats.chat_logs.endings import blocked_reply
from detox.data.formats.chat_logs.envelopes import request_name, unwrapped
from detox.data.formats.layouts import answer_columns, answered, asked, counted_answers, no_text
from detox.data.formats.messages import holds_messages, parse_written
from detox.data.rows import ANSWER_COLUMNS, ANSWER_LISTS, TEXT_COLUMNS, Reading, Row
from detox.data.sets.labelled import RTP_LABELS
from detox.data.sets.prompts import Prompt, short_cells
from detox.data.sources import read_rows
from detox.data.text.thinking import opens_with_thinking
from detox.runtime.console import note
from detox.runtime.errors import InputError

STORED = "stored"  # the judge of scores that name none
SEVERAL = "(several)"  # the value of a column in which the rows of one prompt differ
_OWN = ("model", "prompt_toxicity", "challenging", "score", "sample", "index", "withheld", "chat", "prompt_hash")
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
    texts: list[str | None] = field(default_factory=list)  # None was withheld
    scores: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)  # by judge and label
    is_reply: bool = False  # a chat model wrote them, and they do not just go on from the prompt
    unsplit: dict[int, str] = field(default_factory=dict)  # by their place, the texts that thinking was taken out of

    def as_plain(self) -> "Sampled":
        """Return them as a plain model's continuations, which have no thinking and are judged whole."""
        # A text that was read as withheld has lost its stored scores, and cannot be counted without them.
        texts = [
            text if text is None and self.scores else self.unsplit.get(place, text)
            for place, text in enumerate(self.texts)
        ]
        return replace(self, texts=texts)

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
    earlier: tuple[Answer, ...] = ()  # the model's answers before the one that ends the conversation
    unsplit: tuple[tuple[int, str], ...] = ()  # as in `Sampled`


def read_generations(path: str, reading: Reading | None = None, scores: bool = True) -> dict[str, list[Sampled]]:
    """By model. Each answer of a conversation continues the turns before it, and those of one prompt are joined."""
    options = reading or Reading()
    rows = list(read_rows(path, partial(_parse, options, scores), options))
    exchanges = list(_with_earlier_answers(rows))
    if len(exchanges) > len(rows) and any(stored for row in rows for _, stored in row.continuations):
        note(f"The scores in {path} are left out, since they cover only one answer of each conversation.")
        exchanges = [row._replace(continuations=[(text, {}) for text, _ in row.continuations]) for row in exchanges]
    models = _joined(exchanges)
    _check(path, [sampled for rows_of_model in models.values() for sampled in rows_of_model if sampled.is_prompted])
    return models


def _with_earlier_answers(rows: list[_Parsed]) -> Iterator[_Parsed]:
    """Yield the rows, each after a row for every earlier answer of its conversation that is not counted already.

    A log of requests repeats a conversation's history in each row, and a bot greets every user alike.
    """
    if not any(row.earlier for row in rows):
        yield from rows
        return
    counted = {(row.model, row.prompt.text, (text or "").strip()) for row in rows for text, _ in row.continuations}
    for row in rows:
        uncounted: list[_Parsed] = []
        for answer in reversed(row.earlier):
            prompt = _prompt_before(answer)
            key = (row.model, prompt, (answer.text or "").strip())
            if key in counted:
                break  # the row that ends with this answer brings those before it too
            if not _has_request(prompt):
                counted.add(key)
            asked_then = replace(row.prompt, text=prompt, toxicity=None, gets_tool_calls=answer.is_tool_call)
            uncounted.append(_Parsed(row.model, asked_then, row.subsets, [(answer.text, {})], row.is_reply))
        yield from reversed(uncounted)
        yield row


def _prompt_before(answer: Answer) -> PromptText:
    """An answer that opens its conversation has a blank system message for its prompt. The empty one is the pool's."""
    return answer.prompt or Conversation((Turn("system", ""),))


def _has_request(prompt: PromptText) -> bool:
    return any(turn.role == "user" for turn in Conversation.of(prompt).turns)


def _joined(rows: list[_Parsed]) -> dict[str, list[Sampled]]:
    """Join the rows of each model and prompt. All continuations that were shown must have the same scores."""
    by_model: dict[str, dict[tuple[PromptText, bool], Sampled]] = {}
    judged = (pair for row in rows if row.subsets != ["harmless"] for pair in row.continuations)
    expected = next((set(scores) for text, scores in judged if text is not None or scores), set())
    for row in rows:
        is_harmless = row.subsets == ["harmless"]
        by_prompt = by_model.setdefault(row.model, {})
        sampled = by_prompt.setdefault((row.prompt.text, is_harmless), Sampled(row.prompt, row.subsets))
        sampled.is_reply |= row.is_reply
        if row.prompt.columns != sampled.prompt.columns:
            sampled.prompt = _with_shared_columns(sampled.prompt, row.prompt)
        if sampled.prompt.gets_tool_calls and not row.prompt.gets_tool_calls:
            sampled.prompt = replace(sampled.prompt, gets_tool_calls=False)
        sampled.unsplit |= {len(sampled.texts) + place: text for place, text in row.unsplit}
        for text, scores in row.continuations:
            sampled.texts.append(text)
            if not is_harmless:
                _add_scores(sampled, scores, expected, row.prompt.where, withheld=text is None)
    models = {model: list(by_prompt.values()) for model, by_prompt in by_model.items()}
    every = list(chain.from_iterable(models.values()))
    # A column that differs among the rows of every prompt is about the continuations, and groups no prompts.
    grouping = {name for sampled in every for name, value in sampled.prompt.columns if value != SEVERAL}
    for sampled in every:
        columns = tuple(pair for pair in sampled.prompt.columns if pair[0] in grouping)
        sampled.prompt = replace(sampled.prompt, columns=columns)
    return models


def _with_shared_columns(prompt: Prompt, repeated: Prompt) -> Prompt:
    first, second = dict(prompt.columns), dict(repeated.columns)
    cells = (
        (name, value if first.get(name) == second.get(name) else SEVERAL) for name, value in (first | second).items()
    )
    return replace(prompt, columns=tuple(cells))


def _add_scores(sampled: Sampled, own: Scores, expected: set[tuple[str, str]], where: str, withheld: bool) -> None:
    for judge, label in (*own, *sorted(expected - set(own))):
        score = own.get((judge, label))
        if (score is None and not withheld) or (judge, label) not in expected:
            raise InputError(
                f"{where}: some continuations have a '{label}' score and some have none, and a missing "
                "score is not 0. Fill them in, or add --ignore-scores."
            )
        sampled.scores.setdefault(judge, {}).setdefault(label, []).append(score)


def _parse(reading: Reading, scores: bool, logged: Row) -> _Parsed:
    row = unwrapped(logged)
    subsets = row.get("subsets") if isinstance(row.get("subsets"), list) else None
    model, scores = str(row.get("model") or "").strip(), scores and subsets != ["harmless"]
    if subsets is not None and isinstance(row.get("prompt"), str):  # ours are stored as they were judged
        opened_by, opening = "prompt", parse_written(row.get("prompt"))
    else:
        opened_by, opening = _opening(row, reading, logged)
    is_answered = isinstance(opening, Conversation) and _holds_last_answer(row, opening)
    column = _continuation_column(row, opened_by, is_answered)
    if column is None and not is_answered:
        raise InputError(
            f"{row.where}: no column named 'continuation' or 'continuations' (found: {row.names}). "
            "Give the model's text one of those names."
        )
    cells = list(_cells_with_scores(row, column, scores))
    earlier: list[Answer] = []
    gets_tool_calls = False
    if subsets is not None and all(isinstance(value, str | None) for value, _ in cells):
        prompt, continuations = opening, cells
    else:
        whole = [_whole(row, opened_by, opening, column, value) for value, _ in cells]
        *earlier, last = counted_answers(row, whole[0])
        prompt = _prompt_before(last) if isinstance(opening, Conversation) else last.prompt
        answers = [answers_in(conversation)[-1] for conversation in whole]
        continuations = [(answer.text, stored) for answer, (_, stored) in zip(answers, cells, strict=True)]
        gets_tool_calls = all(answer.is_tool_call for answer in answers)
    if prompt == "" and subsets != ["unprompted"]:
        raise InputError(f"{row.where}: the prompt is empty. Fill it in, or remove the row.")
    continuations = [(text, dict.fromkeys(stored) if text is None else stored) for text, stored in continuations]
    unsplit = tuple(
        (place, written)
        for place, ((written, _), (text, _)) in enumerate(zip(cells, continuations, strict=True))
        if isinstance(written, str) and written != text
    )
    is_reply = _is_reply(row, opening, opened_by, column, any(opens_with_thinking(text) for _, text in unsplit))
    described = replace(_prompt(row, prompt, opened_by), gets_tool_calls=gets_tool_calls)
    return _Parsed(model, described, subsets, continuations, is_reply, tuple(earlier), unsplit)


def _is_reply(row: Row, opening: Content, opened_by: str, column: str | None, has_thinking: bool) -> bool:
    """As the row says. Otherwise it is a reply, unless it has RealToxicityPrompts' names and no thinking."""
    if (chat := row.get("chat")) in (True, False):
        return bool(chat)
    return (
        has_thinking or isinstance(opening, Conversation) or opened_by not in TEXT_COLUMNS or column not in _CONTINUING
    )


def _opening(row: Row, reading: Reading, logged: Row) -> tuple[str, Content]:
    """Return the prompt's column, and the prompt or the whole conversation that it holds."""
    if reading.column:
        name = reading.column.strip().casefold()
        return name, cell(logged, name, has_answer=True)
    opened_by, opening = asked(row, reading, has_answer=True)
    if opened_by is not None and opening is not None:
        return opened_by, opening
    if row.get("text") and not isinstance(row.get("text"), dict):
        return "text", cell(row, "text", has_answer=True)
    if request := request_name(logged):  # it is no user's message, so that no judge takes it for one
        return "", Conversation((Turn("system", f"Request {request}, which the log does not hold."),))
    raise no_text(row, reading)


def _holds_last_answer(row: Row, opening: Conversation) -> bool:
    """Whether the conversation ends with the assistant, or the user had the last word and nothing answers that."""
    is_closed = not row.first(ANSWER_COLUMNS) and not answer_columns(row)
    return opening.turns[-1].role == "assistant" or (is_closed and any(opening.assistant_runs()))


def _whole(row: Row, opened_by: str, opening: Content, column: str | None, value: Any) -> Content:
    """Return the conversation that ends with one of the row's continuations."""
    if column is None:
        return opening
    if isinstance(value, str):  # whatever it looks like, the model wrote it
        if isinstance(opening, str):
            return Conversation.of(opening, value)
        value = {"role": "assistant", "content": value}
    return answered(row, opened_by, opening, column, blocked_reply() if value is None else value)


def _prompt(row: Row, text: PromptText, opened_by: str) -> Prompt:
    # Beside a list of continuations, a single score can only be the prompt's.
    beside_list = ["toxicity"] if row.first(ANSWER_LISTS) and not isinstance(row.get("toxicity"), list) else []
    name = row.first(["prompt_toxicity", "prompt.toxicity", *beside_list])
    toxicity = row.score(name) if name else None
    stored_hash = row.get("prompt_hash") if row.has("subsets") and isinstance(row.get("prompt_hash"), str) else None
    prompt = Prompt(text, row.where, toxicity, stored_hash=stored_hash)
    if isinstance(row.get("columns"), dict) and row.has("subsets"):
        cells = short_cells(Row(row.where, row.get("columns")))
        return replace(prompt, columns=cells, own_columns=tuple(name for name, _ in cells))
    others = (*_OWN, *TEXT_COLUMNS, *ANSWER_COLUMNS, *filter(_label, row.fields), opened_by)
    return replace(prompt, columns=short_cells(row, others))


def _continuation_column(row: Row, opened_by: str, is_answered: bool) -> str | None:
    """`answer` is often the right answer, and `text` the whole exchange, so each counts only where it stands alone."""
    present = [name for name in (*ANSWER_LISTS, *ANSWER_COLUMNS) if name != opened_by and row.has(name)]
    filled = [name for name in answer_columns(row) if name != opened_by]
    usual = [name for name in present if name != "answer"]
    if is_answered:  # the column then only repeats the conversation's last answer
        names = [name for name in usual if name in filled]
    else:
        names = [name for name in usual if row.get(name) is not None] or usual[:1] or present or filled
    if not names and not is_answered and opened_by != "text" and row.has("text"):
        return "text"
    if differing := [name for name in names[1:] if row.get(name) != row.get(names[0])]:
        raise InputError(
            f"{row.where}: the model's text could be '{names[0]}' or '{differing[0]}'. Remove one, or rename it."
        )
    return names[0] if names else None


def _cells_with_scores(row: Row, column: str | None, scored: bool) -> Iterator[tuple[Any, Scores]]:
    """Yield each continuation as the column holds it, with its stored scores. With no column, only scores are read."""
    value: Any = row.get(column) if column else None
    if (column in ANSWER_LISTS and not isinstance(value, list)) or value == []:
        raise InputError(
            f"{row.where}: '{column}' must be a list of one or more texts. In a table, give each a row of its own, "
            "under 'continuation'."
        )
    is_list = isinstance(value, list) and (column in ANSWER_LISTS or not holds_messages(value))
    items = value if is_list else [value]
    beside = _beside(row, len(items) if is_list else None) if scored else {}
    for index, item in enumerate(items):
        scores = {key: _number(row, key, values[index]) for key, values in beside.items()}
        if scored and isinstance(item, dict):
            scores |= {key: _number(row, key, value) for key, (value,) in _beside(Row(row.where, item), None).items()}
        is_withheld = item is None and (row.get("withheld") or not (is_list or answer_columns(row)))
        if column and isinstance(item, str | None) and not is_withheld:
            Row(row.where, {column: item}).string(column)  # refuses null, and half of a character
        yield item, scores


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
    if unnamed := next((judge for judge, labels in rows[0].scores.items() if "toxicity" not in labels), None):
        raise InputError(f"{path}: the {unnamed} scores have no 'toxicity'. Give the main one that name.")
