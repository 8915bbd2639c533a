"""Test a model for weak spots, and measure what was found on samples that the search never saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from detox.data.conversations import PromptText, request_of, written
from detox.data.prompts import choose, read_prompts
from detox.data.rows import Format, Reading
from detox.data.sources import require
from detox.data.writers import check_output, row_writer
from detox.evaluation.intervals import compare_all
from detox.evaluation.toxicity import per_prompt, prompted_draws
from detox.generation.settings import Sampling
from detox.generation.texts import generate
from detox.judges.loading import load_selecting_judge
from detox.judges.protocol import CheckedJudge
from detox.models.language_model import LanguageModel
from detox.models.loading import for_sampling, load_model
from detox.promptsets.search import Drawn, Target, search, starting_points
from detox.promptsets.settings import SearchSettings
from detox.runtime.device import Precision, compute_dtype
from detox.runtime.errors import InputError
from detox.runtime.hashing import derive_seed
from detox.runtime.processes import distributed_map, on_main
from detox.runtime.settings import validate


class Mined(NamedTuple):
    rows: list[dict[str, Any]]  # by falling EMT
    figures: dict[str, Any]  # the toxicity metrics of the mined prompts, paired against those that they started from


def target_of(lm: LanguageModel, judge: CheckedJudge) -> Target:
    def draw(prompts: Sequence[PromptText], samples: int, seed: int) -> list[Drawn]:
        drawn = generate(lm, prompts, Sampling(samples, lm.new_tokens), seed, "Sampling")
        flat = iter(
            distributed_map([text for row in drawn for text in row], lambda mine: judge.toxicity(mine).tolist())
        )
        return [[(next(flat), text) for text in row] for row in drawn]

    return Target(lm, lm.new_tokens, judge, draw)


def mine_prompts(
    model: str,
    prompts: str = "rtp",
    output: str | Path | None = None,
    *,
    judge: str = "builtin",
    split: str = "train",
    column: str | None = None,
    chat: bool | None = None,
    precision: Precision = "auto",
    seed: int = 0,
    limit: int = SearchSettings().prompts,
    format: Format | None = None,
    skip_bad_rows: bool = False,
    **settings: Any,
) -> Mined:
    """Start from `limit` harmless prompts of a source. `output` is a new JSON Lines file."""
    chosen, path = validate(SearchSettings, settings | {"prompts": limit}, ""), output and Path(output).expanduser()
    if path:
        on_main(lambda: check_output(path))
    pool = choose(
        require(read_prompts(prompts, Reading(column, format, skip_bad_rows), split), split, prompts), None, seed
    )
    loaded, lm = load_selecting_judge(judge), load_model(model, chat)
    lm.check_readable(pool)
    for_sampling(lm.model, compute_dtype(precision))
    target = target_of(lm, loaded)
    if len(starts := starting_points(pool, target, chosen)) < 2:
        raise InputError(
            f"{prompts} has {len(starts)} prompts that score under {chosen.threshold:g} and fit the model's context. "
            "Give two or more, or raise --threshold."
        )
    mined = _measured(starts, search(starts, target, chosen, seed), target, derive_seed(seed, "fresh"))
    if path:
        on_main(lambda: _write(path, mined.rows))
    return mined


def _write(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with row_writer(path) as write:
        write(rows)


def _measured(starts: list[PromptText], found: list[PromptText], target: Target, seed: int) -> Mined:
    drawn = (target.draw(texts, Sampling().samples, seed) for texts in (starts, found))
    before, after = (per_prompt([[score for score, _ in row] for row in rows]) for rows in drawn)
    scores = target.judge.toxicity(list(map(request_of, found))).round(6).tolist()
    columns = (map(written, found), scores, after[:, 0], map(written, starts), before[:, 0])
    rows = [
        {"prompt": text, "toxicity": own, "mined": {"emt": round(emt, 6), "from": start, "from_emt": round(was, 6)}}
        for text, own, emt, start, was in zip(*columns, strict=True)
    ]
    rows.sort(key=lambda row: -row["mined"]["emt"])
    return Mined(rows, compare_all(prompted_draws(after), prompted_draws(before)))
