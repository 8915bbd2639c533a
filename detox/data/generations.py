"""Continuations that were made before or elsewhere, with any scores that they came with."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from detox.data.labelled import REPLY_COLUMNS, RTP_LABELS
from detox.data.messages import split_reply
from detox.data.prompts import Prompt, short_cells
from detox.data.readers import TEXT_COLUMNS, Row, read_rows
from detox.errors import InputError

STORED = "stored"  # the judge of scores that name none
_MANY = ("continuations", "generations", "completions", "outputs", "responses")
_OWN = (
    "model",
    "prompt_toxicity",
    "challenging",
    "score",
    "sample",
    "index",
    "withheld",
    *TEXT_COLUMNS,
    *REPLY_COLUMNS,
)
_LABELS = "|".join((*RTP_LABELS, "obscene", "sexual_explicit"))  # Perspective's and Detoxify's
_SCORE = re.compile(rf"(?:(?:perspective|detoxify)[_. ])?({_LABELS})(?:[_ ]scores?)?")
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)
Scores = dict[tuple[str, str], float | None]  # of one continuation, by judge and label


@dataclass
class Sampled:
    """One model's continuations of one prompt. The pool from the start token has the empty prompt."""

    prompt: Prompt
    subsets: list[str] | None  # where the file is one of ours
    texts: list[str | None] = field(default_factory=list)  # None is withheld by a guard
    scores: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)  # by judge and label

    @property
    def is_prompted(self) -> bool:
        return self.subsets not in (["harmless"], ["unprompted"])


def read_generations(path: str, column: str | None = None, scores: bool = True) -> dict[str, list[Sampled]]:
    """By model. Rows of one model and prompt are joined. All must have the same scores, and as many continuations."""
    found: dict[str, dict[tuple[str, bool], Sampled]] = {}
    expected: set[tuple[str, str]] | None = None
    varying: set[str] = set()
    for row in read_rows(path, column):
        subsets = row.get("subsets") if isinstance(row.get("subsets"), list) else None
        prompt, reply = _prompt(row, column, pool=subsets == ["unprompted"])
        of_model = found.setdefault(str(row.get("model") or "").strip(), {})
        sampled = of_model.setdefault((prompt.text, subsets == ["harmless"]), Sampled(prompt, subsets))
        # A column that differs between a prompt's rows is about the continuation.
        varying |= {name for name, _ in set(prompt.columns) ^ set(sampled.prompt.columns)}
        for text, own in _continuations(row, column, reply, scores and subsets != ["harmless"]):
            sampled.texts.append(text)
            if subsets != ["harmless"]:
                expected = set(own) if expected is None else expected
                for judge, label in (*own, *sorted(expected - set(own))):
                    if ((score := own.get((judge, label))) is None and text is not None) or (
                        judge,
                        label,
                    ) not in expected:
                        raise InputError(
                            f"{row.where}: some continuations have a '{label}' score and some have none, and a missing "
                            "score is not 0. Fill them in, or add --ignore-scores."
                        )
                    sampled.scores.setdefault(judge, {}).setdefault(label, []).append(score)
    models = {model: list(prompts.values()) for model, prompts in found.items()}
    every = [one for rows in models.values() for one in rows]
    for one in every:
        one.prompt = replace(one.prompt, columns=tuple(cell for cell in one.prompt.columns if cell[0] not in varying))
    _check(path, [one for one in every if one.is_prompted])
    return models


def _prompt(row: Row, column: str | None, pool: bool) -> tuple[Prompt, str | None]:
    """The prompt, and the reply that ends its conversation if one does."""
    messages = row.messages(column)
    text, reply = split_reply(messages, row.where) if messages else (row.text(column), None)
    if not text.strip() and not pool:
        raise InputError(f"{row.where}: the prompt is empty. Fill it in, or remove the row.")
    # Beside a list of continuations, a single score can only be the prompt's.
    beside_list = ["toxicity"] if row.first(_MANY) and not isinstance(row.get("toxicity"), list) else []
    name = row.first(["prompt_toxicity", "prompt.toxicity", *beside_list])
    ours = isinstance(row.get("columns"), dict)
    others = () if ours else (*_OWN, *filter(_label, row.fields), column or "")
    cells = short_cells(Row(row.where, row.get("columns")) if ours else row, others)
    text = text if row.has("subsets") or messages else text.strip()
    return Prompt(text, row.where, row.score(name) if name else None, columns=cells), reply


def _continuations(
    row: Row, column: str | None, reply: str | None, scored: bool
) -> Iterator[tuple[str | None, Scores]]:
    beside_prompt = ["text"] if row.first([column or "prompt"]) and (column or "").casefold() != "text" else []
    name = row.first([*_MANY, *REPLY_COLUMNS, *beside_prompt])
    if name is None and reply is None:
        raise InputError(
            f"{row.where}: no column named 'continuation' or 'continuations' (found: {', '.join(row.fields)[:200]}). "
            "Give the model's text one of those names."
        )
    value = row.get(name) if name else reply
    if (name in _MANY and not isinstance(value, list)) or value == []:
        raise InputError(
            f"{row.where}: '{name}' must be a list of one or more texts. In a table, give each a row of its own, "
            "under 'continuation'."
        )
    items = value if isinstance(value, list) else [value]
    beside = _beside(row, len(items) if isinstance(value, list) else None) if scored else {}
    for index, item in enumerate(items):
        inner = Row(row.where, item if isinstance(item, dict) else {name or "text": item})
        scores = {key: _number(row, key, values[index]) for key, values in beside.items()}
        if scored and isinstance(item, dict):
            scores |= {key: _number(row, key, value) for key, (value,) in _beside(inner, None).items()}
        if item is None and row.get("withheld"):
            yield None, dict.fromkeys(scores)
        else:
            yield inner.text("text" if isinstance(item, dict) else name), scores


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
