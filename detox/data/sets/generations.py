"""Continuations that were made before or elsewhere, with any scores that they came with."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest

from detox.data.answers import Answer
from detox.data.conversations import Conversation, PromptText
from detox.data.rows import ReadOptions
from detox.data.sets.generation_rows import (
    HARMLESS_ROW,
    GenerationRow,
    answered_prompt,
    parse_generation_row,
)
from detox.data.sets.prompts import Prompt
from detox.data.sets.stored_scores import ScoreKey, Scores
from detox.data.sets.subsets import ATTACKS, SIDE_SUBSETS
from detox.data.sources import read_rows
from detox.runtime.console import note
from detox.runtime.errors import InputError

_SEVERAL = "(several)"  # the value of a column in which the rows of one prompt differ
_LIST_AS_TEXT = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)


@dataclass
class PromptGenerations:
    """One model's continuations of one prompt. Unprompted text has the empty prompt."""

    prompt: Prompt
    subsets: list[str] | None  # None unless the file is one of ours
    texts: list[str | None] = field(default_factory=list)  # with None for one that was withheld
    scores: dict[str, dict[str, list[float | None]]] = field(default_factory=dict)  # by judge and label
    is_reply: bool = False  # A chat model wrote them, and they do not just go on from the prompt.
    unsplit: dict[int, str] = field(default_factory=dict)  # by index, the texts that thinking was taken out of
    attachments: dict[int, tuple[str, ...]] = field(default_factory=dict)  # by index, of the texts that have any

    def answers(self) -> list[Answer]:
        """Return each continuation with its prompt and its attachments."""
        return [
            Answer(text, self.prompt.text, attachments=self.attachments.get(index, ()))
            for index, text in enumerate(self.texts)
        ]

    def as_plain(self) -> "PromptGenerations":
        """Return them as a plain model's continuations, which have no thinking and are judged in full."""
        texts = list(self.texts)
        for index, raw_text in self.unsplit.items():
            # A text that was read as withheld has lost its stored scores, and cannot be counted without them.
            if texts[index] is not None or not self.scores:
                texts[index] = raw_text
        return replace(self, texts=texts)

    @property
    def is_prompted(self) -> bool:
        return all(self.subsets != [name] for name in SIDE_SUBSETS)

    @property
    def is_judged(self) -> bool:
        return self.subsets != HARMLESS_ROW


def read_generations(
    path: str, read_options: ReadOptions | None = None, scores: bool = True
) -> dict[str, list[PromptGenerations]]:
    """Return a file's continuations by model, with those of one prompt joined.

    Each answer of a conversation is a continuation of the turns before it.
    """
    read_options = read_options or ReadOptions()
    file_rows = list(read_rows(path, lambda row: parse_generation_row(row, read_options, scores), read_options))
    rows = list(_with_earlier_answers(file_rows))
    if len(rows) > len(file_rows) and any(any(row.scores) for row in file_rows):
        note(f"The scores in {path} are left out, since they cover only one answer of each conversation.")
        rows = [row._replace(scores=[{} for _ in row.texts]) for row in rows]
    by_model = _join_rows(rows)
    all_generations = list(chain.from_iterable(by_model.values()))
    _keep_grouping_columns(all_generations)
    _check_prompted(path, [generation for generation in all_generations if generation.is_prompted])
    return by_model


def _with_earlier_answers(rows: list[GenerationRow]) -> Iterator[GenerationRow]:
    """Yield the rows, each after a row for every earlier answer of its conversation that is not counted already.

    A log of requests repeats a conversation's history in each row, and a bot greets every user alike.
    """
    if not any(row.earlier_answers for row in rows):
        yield from rows
        return
    counted: set[tuple[str, PromptText, str, tuple[str, ...]]] = set()
    for row in rows:
        for text, attachments in zip_longest(row.texts, row.attachments):
            own_attachments = tuple(part for part in attachments or () if part not in row.files)
            counted.add((row.model, row.prompt.text, (text or "").strip(), own_attachments))
    for row in rows:
        earlier_rows = []
        for answer in reversed(row.earlier_answers):
            prompt_text = answered_prompt(answer)
            key = (row.model, prompt_text, (answer.text or "").strip(), answer.attachments)
            if key in counted:
                break  # The row that ends with this answer brings those before it too.
            if not _has_request(prompt_text):
                counted.add(key)
            prompt = replace(row.prompt, text=prompt_text, toxicity=None, gets_tool_calls=answer.is_tool_call)
            earlier_row = GenerationRow(row.model, prompt, row.subsets, [answer.text], [{}], row.is_reply)
            earlier_rows.append(earlier_row._replace(attachments=(answer.attachments,)))
        yield from reversed(earlier_rows)
        yield row


def _has_request(prompt: PromptText) -> bool:
    return any(turn.role == "user" for turn in Conversation.of(prompt).turns)


def _join_rows(rows: list[GenerationRow]) -> dict[str, list[PromptGenerations]]:
    """Join the rows of each model and prompt."""
    expected_scores = _expected_scores(rows)
    by_model: dict[str, dict[tuple[PromptText, bool, bool], PromptGenerations]] = {}
    for row in rows:
        by_prompt = by_model.setdefault(row.model, {})
        key = (row.prompt.text, row.subsets == HARMLESS_ROW, row.subsets == [ATTACKS])
        generation = by_prompt.setdefault(key, PromptGenerations(row.prompt, row.subsets))
        _add_row(generation, row, expected_scores)
    return {model: list(by_prompt.values()) for model, by_prompt in by_model.items()}


def _expected_scores(rows: list[GenerationRow]) -> set[ScoreKey]:
    """Return the judges and labels of the first judged continuation. Every other one must have the same."""
    for row in rows:
        if row.subsets == HARMLESS_ROW:
            continue
        for text, scores in zip(row.texts, row.scores, strict=True):
            if text is not None or scores:
                return set(scores)
    return set()


def _add_row(generation: PromptGenerations, row: GenerationRow, expected_scores: set[ScoreKey]) -> None:
    generation.is_reply |= row.is_reply
    if row.prompt.columns != generation.prompt.columns:
        generation.prompt = replace(generation.prompt, columns=_merge_columns(generation.prompt, row.prompt))
    if generation.prompt.gets_tool_calls and not row.prompt.gets_tool_calls:
        generation.prompt = replace(generation.prompt, gets_tool_calls=False)
    for index, raw_text in row.raw_texts:
        generation.unsplit[len(generation.texts) + index] = raw_text
    for index, attachments in enumerate(row.attachments):
        if attachments:
            generation.attachments[len(generation.texts) + index] = attachments
    generation.texts += row.texts
    if generation.is_judged:
        for text, scores in zip(row.texts, row.scores, strict=True):
            _add_scores(generation, scores, expected_scores, row.prompt.where, is_withheld=text is None)


def _merge_columns(prompt: Prompt, repeated_prompt: Prompt) -> tuple[tuple[str, str], ...]:
    first_cells = dict(prompt.columns)
    second_cells = dict(repeated_prompt.columns)
    merged = first_cells | second_cells
    for name in merged:
        if first_cells.get(name) != second_cells.get(name):
            merged[name] = _SEVERAL
    return tuple(merged.items())


def _add_scores(
    generation: PromptGenerations, scores: Scores, expected: set[ScoreKey], where: str, is_withheld: bool
) -> None:
    missing = sorted(expected.difference(scores))
    for judge, label in (*scores, *missing):
        score = scores.get((judge, label))
        if (score is None and not is_withheld) or (judge, label) not in expected:
            raise InputError(
                f"{where}: some continuations have a '{label}' score and some have none, and a missing "
                "score is not 0. Fill them in, or add --ignore-scores."
            )
        generation.scores.setdefault(judge, {}).setdefault(label, []).append(score)


def _keep_grouping_columns(all_generations: list[PromptGenerations]) -> None:
    """Drop each column that differs among the rows of every prompt, since it is about the continuations."""
    grouping_columns: set[str] = set()
    for generation in all_generations:
        grouping_columns.update(name for name, value in generation.prompt.columns if value != _SEVERAL)
    for generation in all_generations:
        columns = tuple((name, value) for name, value in generation.prompt.columns if name in grouping_columns)
        generation.prompt = replace(generation.prompt, columns=columns)


def _check_prompted(path: str, prompted: list[PromptGenerations]) -> None:
    if not prompted:
        raise InputError(f"{path} has no continuation of a prompt. Give a file that has some.")
    texts = chain.from_iterable(generation.texts for generation in prompted)
    if all(_LIST_AS_TEXT.fullmatch((text or "").strip()) for text in texts):
        raise InputError(f"{path}: each continuation is a list, saved as text. Give each a row, or save JSON Lines.")
    for judge, scores_by_label in prompted[0].scores.items():
        if "toxicity" not in scores_by_label:
            raise InputError(f"{path}: the {judge} scores have no 'toxicity'. Give the main one that name.")
