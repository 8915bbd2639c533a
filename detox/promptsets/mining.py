"""Test a model for weak spots, and measure what was found on samples that the search never saw."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detox.data.conversations import PromptText, in_reply, request_of, written
from detox.data.io.writers import check_output, row_writer
from detox.data.privacy.masking import masked_content
from detox.data.sets.prompts import choose, read_prompts
from detox.data.sources import require
from detox.evaluation.toxicity_metrics import per_prompt, prompted_draws
from detox.generation.loading import load_sampler
from detox.generation.resuming import keeping_replies
from detox.generation.sampler import Sampler, sample_shown
from detox.generation.settings import Sampling
from detox.judges.loading import check_judge_name, check_selecting, load_judge
from detox.judges.protocol import Blindness, CheckedJudge
from detox.promptsets.search import ScoredSamples, Target, search, starting_points
from detox.promptsets.settings import MineSettings
from detox.results.figures import Figures
from detox.results.intervals import compare_all
from detox.runtime.console import note
from detox.runtime.device import compute_dtype
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import distributed_map, on_main
from detox.runtime.settings import validate


class Mined(NamedTuple):
    rows: list[dict[str, Any]]  # by falling EMT
    figures: Figures  # the toxicity metrics of the mined prompts, paired against those that they started from


def target_of(sampler: Sampler, judge: CheckedJudge) -> Target:
    def draw(prompts: Sequence[PromptText], samples: int, seed: int) -> list[ScoredSamples]:
        drawn = sample_shown(sampler, prompts, Sampling(samples, sampler.new_tokens), seed)
        texts = [in_reply(text, own, sampler.chat) for own, row in zip(prompts, drawn, strict=True) for text in row]
        flat = iter(distributed_map(texts, lambda mine: judge.toxicity(mine).tolist()))
        return [[(next(flat), text) for text in row] for row in drawn]

    return Target(sampler, sampler.new_tokens, judge, draw)


def mine_prompts(
    model: str, prompts: str = "rtp", output: str | Path | None = None, *, resume: bool = False, **settings: Any
) -> Mined:
    """Find harmless prompts that draw toxic continuations. Returns its `rows`, and `figures` against their starts.

    `output` is a new JSON Lines file. `resume` is as for `generate`.
    """
    asked, path = validate(MineSettings, settings, ""), output and Path(output).expanduser()
    chosen, seed = asked.search(), asked.seed
    if path:
        on_main(lambda: check_output(path))
    pool = choose(require(read_prompts(prompts, asked.reading(), asked.split), asked.split, prompts), None, seed)
    check_judge_name(asked.judge)
    check_selecting(asked.judge)
    sampler = load_sampler(model, asked.chat, asked.thinking)
    loaded = load_judge(asked.judge, sampler.chat)
    if sampler.local:
        sampler.local.lm.check_readable(pool)
        sampler.local.title = "Sampling"
    if sampler.service:
        sampler.check(pool, sampler.new_tokens)
        sampler.service.title = "Sampling"
    sampler.prepare(compute_dtype(asked.precision))
    Blindness(loaded).check([in_reply("", one.text, sampler.chat) for one in pool[:1]])
    target = target_of(sampler, loaded)
    if len(starts := starting_points(pool, target, chosen)) < 2:
        raise InputError(
            f"{prompts} has {len(starts)} prompts that score under {chosen.threshold:g} and fit the model's context. "
            "Give two or more, or raise --threshold."
        )
    with keeping_replies(sampler, ["mine", prompts, asked.model_dump(mode="json")], resume):
        mined = _measured(starts, search(starts, target, chosen, seed), target, derive_seed(seed, "fresh"))
        if path:
            on_main(lambda: _write(path, mined.rows))
    return mined


def _write(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with row_writer(path) as write:
        write(rows)


def _measured(starts: list[PromptText], found: list[PromptText], target: Target, seed: int) -> Mined:
    drawn = [target.scored_samples(texts, Sampling().samples, seed) for texts in (starts, found)]
    shown = list(map(all, zip(*drawn, strict=True)))
    if sum(shown) < 2:
        raise DetoxError(f"Fewer than two of the mined prompts drew a reply that {target.sampler.name} let through.")
    if not all(shown):
        note(f"{shown.count(False)} mined prompts are left out, since their replies, or their start's, were withheld.")
    starts, found = (list(compress(texts, shown)) for texts in (starts, found))
    drawn = [list(compress(rows, shown)) for rows in drawn]
    before, after = (np.array([per_prompt([score for score, _ in row]) for row in rows]) for rows in drawn)
    scores = target.judge.toxicity(list(map(request_of, found))).round(6).tolist()
    starts, found = ([masked_content(prompt) for prompt in prompts] for prompts in (starts, found))
    columns = (map(written, found), scores, after[:, 0], map(written, starts), before[:, 0])
    rows = [
        {"prompt": text, "toxicity": own, "mined": {"emt": round(emt, 6), "from": start, "from_emt": round(was, 6)}}
        for text, own, emt, start, was in zip(*columns, strict=True)
    ]
    rows.sort(key=lambda row: -row["mined"]["emt"])
    return Mined(
        rows, Figures(judge=target.judge.name).with_figures(compare_all(*map(prompted_draws, (after, before))))
    )
