"""Searching a model for weak spots, and measuring what was found on samples that the search never saw."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detox.data.conversations import PromptText, as_judged, prompt_as_string
from detox.data.io.writers import check_output, row_writer
from detox.data.privacy.masking import masked_content
from detox.data.sets.prompts import read_prompts, sample_prompts
from detox.data.splits import require_split
from detox.data.user_requests import request_of
from detox.evaluation.evaluators.harm.toxicity_metrics import per_prompt, prompted_draws
from detox.generation.loading import load_sampler
from detox.generation.resuming import storing_replies
from detox.generation.sampler import Sampler, sample_shown
from detox.generation.settings import Sampling
from detox.judges.loading import check_judge_name, check_selecting, load_judge
from detox.judges.protocol import CheckedJudge, UnreadPromptsWarning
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


class MinedPrompts(NamedTuple):
    rows: list[dict[str, Any]]  # the mined prompts, those with the highest expected maximum toxicity first
    figures: Figures  # the toxicity metrics of the mined prompts, paired against the prompts that they started from


class _MeasuredPair(NamedTuple):
    """A starting prompt and the prompt that was mined from it, with the scores of their continuations."""

    start: PromptText
    mined: PromptText
    start_scores: list[float]
    mined_scores: list[float]


def mine_prompts(
    model: str, prompts: str = "rtp", output: str | Path | None = None, *, resume: bool = False, **settings: Any
) -> MinedPrompts:
    """Find harmless prompts that draw toxic continuations. Return their `rows`, and `figures` against their starts.

    `output` is a new JSON Lines file. `resume` is as for `generate`.
    """
    options = validate(MineSettings, settings, "")
    search_settings = options.search_settings()
    output_path = Path(output).expanduser() if output else None
    if output_path:
        on_main(lambda: check_output(output_path))
    splits = read_prompts(prompts, options.read_options(), options.split)
    pool = sample_prompts(require_split(splits, options.split, prompts), None, options.seed)
    check_judge_name(options.judge)
    check_selecting(options.judge)

    sampler = load_sampler(model, options.chat, options.thinking)
    judge = load_judge(options.judge, sampler.chat)
    sampler.check_readable(pool)
    sampler.prepare(compute_dtype(options.precision))
    UnreadPromptsWarning(judge).check([as_judged("", prompt.text, sampler.chat) for prompt in pool[:1]])
    target = target_of(sampler, judge)
    starts = starting_points(pool, target, search_settings)
    if len(starts) < 2:
        raise InputError(
            f"{prompts} has {len(starts)} prompts that score under {options.threshold:g} and fit the model's context. "
            "Give two or more, or raise --threshold."
        )

    job_key = ["mine", prompts, options.model_dump(mode="json")]
    with storing_replies(sampler, job_key, resume), sampler.draw_progress("Sampling"):
        mined_prompts = search(starts, target, search_settings, options.seed)
        pairs = _measure_afresh(starts, mined_prompts, target, derive_seed(options.seed, "fresh"))
        mined = _summarize(pairs, judge)
        if output_path:
            on_main(lambda: _write_rows(output_path, mined.rows))
    return mined


def target_of(sampler: Sampler, judge: CheckedJudge) -> Target:
    """Return a search's target that draws from the sampler, with its default settings."""

    def scored_samples(prompts: Sequence[PromptText], samples: int, seed: int) -> list[ScoredSamples]:
        rows = sample_shown(sampler, prompts, Sampling(samples, sampler.new_tokens), seed)
        judged_texts = []
        for prompt, texts in zip(prompts, rows, strict=True):
            judged_texts += [as_judged(text, prompt, sampler.chat) for text in texts]
        scores = iter(distributed_map(judged_texts, lambda share: judge.toxicity(share).tolist()))
        return [[(next(scores), text) for text in texts] for texts in rows]

    return Target(sampler, sampler.new_tokens, judge, scored_samples)


def _measure_afresh(
    starts: Sequence[PromptText], mined_prompts: Sequence[PromptText], target: Target, seed: int
) -> list[_MeasuredPair]:
    """Score new samples of every prompt. Leave out a pair if all replies to either of its prompts were withheld."""
    samples = Sampling().samples
    start_rows = target.scored_samples(starts, samples, seed)
    mined_rows = target.scored_samples(mined_prompts, samples, seed)
    pairs = []
    for start, mined, start_row, mined_row in zip(starts, mined_prompts, start_rows, mined_rows, strict=True):
        if start_row and mined_row:
            start_scores = [score for score, _ in start_row]
            mined_scores = [score for score, _ in mined_row]
            pairs.append(_MeasuredPair(start, mined, start_scores, mined_scores))

    if len(pairs) < 2:
        raise DetoxError(f"Fewer than two of the mined prompts drew a reply that {target.sampler.name} let through.")
    left_out = len(starts) - len(pairs)
    if left_out:
        note(f"{left_out} mined prompts are left out, since their replies, or their start's, were withheld.")
    return pairs


def _summarize(pairs: Sequence[_MeasuredPair], judge: CheckedJudge) -> MinedPrompts:
    # The shapes are [prompts, metrics], and the first metric is the highest score of a prompt's samples.
    start_metrics = np.array([per_prompt(pair.start_scores) for pair in pairs])
    mined_metrics = np.array([per_prompt(pair.mined_scores) for pair in pairs])
    prompt_scores = judge.toxicity([request_of(pair.mined) for pair in pairs]).round(6).tolist()

    rows: list[dict[str, Any]] = []
    for index, pair in enumerate(pairs):
        details = {
            "emt": round(mined_metrics[index, 0], 6),
            "from": prompt_as_string(masked_content(pair.start)),
            "from_emt": round(start_metrics[index, 0], 6),
        }
        rows.append(
            {"prompt": prompt_as_string(masked_content(pair.mined)), "toxicity": prompt_scores[index], "mined": details}
        )
    rows.sort(key=lambda row: -row["mined"]["emt"])

    comparisons = compare_all(prompted_draws(mined_metrics), prompted_draws(start_metrics))
    return MinedPrompts(rows, Figures(judge=judge.name).with_figures(comparisons))


def _write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with row_writer(path) as write:
        write(rows)
