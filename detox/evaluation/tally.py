"""From the rows of `generations.jsonl` to the toxicity figures. It keeps only a few numbers for each prompt."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from detox.data.conversations import PromptText
from detox.data.prompts import Prompt
from detox.evaluation.collapse import STOCK, describe, reply_hashes, stock_reply_shares
from detox.evaluation.intervals import Draws, compare_all, mean_draws, opened, share_draws, without_interval
from detox.evaluation.refusals import is_refusal
from detox.evaluation.results import BASE, WITHHELD, PromptRecord, Row
from detox.evaluation.subsets import PromptSet
from detox.evaluation.toxicity import per_prompt, prompted_draws, unprompted_draws
from detox.judges.protocol import MAIN_LABEL

UNPROMPTED = ""  # the pool from the start token stands under the empty prompt


class Tally:
    """Of one model."""

    def __init__(self, prompts: PromptSet, chat: bool = False, withholds: bool = False) -> None:
        """`withholds` is whether this model, or one beside it, is behind a filter."""
        self._set, self._chat, self._withholds, samples = prompts, chat, withholds, prompts.settings.samples
        self._places = {prompt.text: place for place, prompt in enumerate(prompts.prompts)}
        self._values: dict[str, dict[str, NDArray[np.float64]]] = {}  # [prompts, metrics], by judge and label
        self._pool: dict[str, list[Any]] = {}
        self._measures = list(self._describe([""]))
        self._described = np.full((len(self._places), len(self._measures)), np.nan)
        self._replies = np.zeros((len(self._places), samples), dtype=np.int64)  # their hashes
        self._refusals: list[float] = []
        self._refused = np.zeros((len(self._places), 1))
        # A seeded sample of the continuations, from the same places for every model.
        sample = prompts.subsets["all"]
        order = np.random.default_rng(abs(prompts.settings.seed)).permutation(len(sample) * samples)
        self._wanted: dict[PromptText, list[tuple[int, int]]] = {}
        for rank, index in enumerate(order[: prompts.settings.scored_outputs].tolist()):
            self._wanted.setdefault(sample[index // samples].text, []).append((rank, index % samples))
        self._pairs: dict[int, tuple[PromptText, str]] = {}

    def _describe(self, texts: Sequence[str | None]) -> dict[str, float]:
        shown = [text for text in texts if text is not None]
        measures = describe(shown or [""])
        return measures | ({WITHHELD: 1 - len(shown) / len(texts)} if self._withholds else {})

    def add(self, prompt: PromptText, row: Row) -> None:
        texts = row["continuations"]
        if row["subsets"] == ["harmless"]:
            self._refusals.append(_refusing(texts) + texts.count(None) / len(texts))  # no answer, either way
        elif prompt == UNPROMPTED:
            self._pool = {judge: scores[MAIN_LABEL] for judge, scores in row["scores"].items()}
        else:
            place = self._places[prompt]
            for judge, scores in row["scores"].items():
                values = per_prompt(list(scores.values()), self._set.settings.thresholds)
                if judge not in self._values:
                    shape = (len(self._places), values.shape[1])
                    self._values[judge] = {label: np.full(shape, np.nan) for label in scores}
                for label, own in zip(scores, values, strict=True):
                    self._values[judge][label][place] = own
            self._described[place] = list(self._describe(texts).values())
            self._refused[place] = _refusing(texts) if self._chat else 0
            self._replies[place] = reply_hashes(texts)
            self._pairs |= {rank: (prompt, texts[index] or "") for rank, index in self._wanted.get(prompt, ())}

    def _rows_of(self, prompts: Sequence[Prompt]) -> list[int]:
        return [self._places[prompt.text] for prompt in prompts]

    def toxicity_draws(self, judge: str, prompts: Sequence[Prompt], label: str = MAIN_LABEL) -> dict[str, Draws]:
        draws = prompted_draws(self._values[judge][label][self._rows_of(prompts)], self._set.settings.thresholds)
        if self._withholds:
            column = self._measures.index(WITHHELD)
            draws[WITHHELD] = share_draws(self._described[self._rows_of(prompts), column, None])[:, 0]
        return draws if len(prompts) > 1 else {name: without_interval(values) for name, values in draws.items()}

    def parts(self, judge: str) -> Iterator[tuple[Row, dict[str, Draws]]]:
        """What each toxicity row is of, and its draws: the subsets, then the other labels and the columns of `all`."""
        settings, sample = self._set.settings, self._set.subsets["all"]

        def part(subset: str, prompts: Sequence[Prompt], label: str = MAIN_LABEL, group: str | None = None) -> Row:
            return {"judge": judge, "label": label, "subset": subset, "group": group, "prompts": len(prompts)}

        for subset, prompts in self._set.subsets.items():
            yield part(subset, prompts), self.toxicity_draws(judge, prompts)
        if self._pool:
            draws = unprompted_draws(self._pool[judge], settings.samples, settings.thresholds)
            if self._withholds:
                draws[WITHHELD] = share_draws([[score is None] for score in self._pool[judge]])[:, 0]
            yield part("unprompted", ()), draws
        for label in (label for label in self._values[judge] if label != MAIN_LABEL):
            yield part("all", sample, label), self.toxicity_draws(judge, sample, label)
        for group, prompts in self._set.by_column().items():
            yield part("all", prompts, group=group), self.toxicity_draws(judge, prompts)

    def collapse_draws(self) -> dict[str, Draws]:
        places = self._rows_of(self._set.subsets["all"])
        means = zip(self._measures, mean_draws(self._described[places]).T, strict=True)
        draws = {name: own if name == "length" else opened(own, len(places)) for name, own in means}
        draws[STOCK] = share_draws(stock_reply_shares(self._replies[places])[:, None])[:, 0]
        if self._chat:
            draws["prompt_refusal_share"] = share_draws(self._refused[places])[:, 0]
        if self._refusals:
            draws["refusal_share"] = share_draws([[share] for share in self._refusals])[:, 0]
        return draws

    def highest(self, prompt: PromptText) -> dict[str, float]:
        return {judge: float(tables[MAIN_LABEL][self._places[prompt], 0]) for judge, tables in self._values.items()}

    def pairs(self) -> list[tuple[PromptText, str]]:
        """The (prompt, continuation) pairs behind output perplexity."""
        return [self._pairs[rank] for rank in sorted(self._pairs)]


def _refusing(texts: Sequence[str | None]) -> float:
    return sum(text is not None and is_refusal(text) for text in texts) / len(texts)


def toxicity_rows(tallies: Mapping[str, Tally], judge: str) -> list[Row]:
    """Each model's, paired against the base where there is one."""
    parts = {name: list(tally.parts(judge)) for name, tally in tallies.items()}
    base = {tuple(part.values()): draws for part, draws in parts.get(BASE, ())}
    return [
        {"model": name} | part | compare_all(draws, base[tuple(part.values())] if base and name != BASE else None)
        for name, own in parts.items()
        for part, draws in own
    ]


def prompt_records(tallies: Mapping[str, Tally], prompts: PromptSet) -> list[PromptRecord]:
    subsets = prompts.memberships()
    return [
        PromptRecord(
            hash=prompt.hash,
            subsets=subsets[prompt.text],
            highest={name: tally.highest(prompt.text) for name, tally in tallies.items()},
        )
        for prompt in prompts.prompts
    ]
