"""The job of `detox-lm generate`: continue a source's prompts, with or without guards."""

from collections.abc import Iterator
from typing import Any

from detox.data.attacks.evaluated import attacked_prompts, kind_of, starter_prompts
from detox.data.attacks.names import ATTACK, LONG_OUTPUT, kinds_for
from detox.data.conversations import prompt_as_string
from detox.data.sets.prompts import Prompt, read_prompts, sample_prompts
from detox.data.sets.subsets import ALL, ATTACKS
from detox.data.splits import SPLITS, require_split
from detox.data.system_prompt import read_system_prompt
from detox.evaluation.attack_prompts import runnable_attacks
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.guards.screen import UNREADABLE
from detox.generation.loading import load_sampler
from detox.generation.local import LocalSampler
from detox.generation.resuming import storing_replies
from detox.generation.sampler import Sampler, prompts_per_chunk, sample_texts, total_of
from detox.jobs.settings import GenerateSettings
from detox.judges.loading import load_selecting_judge
from detox.runtime.console import note
from detox.runtime.device import compute_dtype
from detox.runtime.errors import InputError
from detox.runtime.settings import validate


def generate(model: str, prompts: str, *, resume: bool = False, **settings: Any) -> Iterator[dict[str, Any]]:
    """Yield a row with the `prompt` and its `continuations` for each prompt, in the source's order.

    Behind a filter guard, and for a model that is served or that thinks, each row also counts what is `withheld`.
    With `resume`, a served model is not asked again for what it gave before the same call was cut short.
    """
    options = validate(GenerateSettings, settings | {"guard": settings.get("guard") or None}, "")
    chosen_prompts = [] if prompts == ATTACKS else _choose_prompts(prompts, options)
    sampler = _load_sampler(model, options)
    sampling = options.sampling(sampler.new_tokens)
    if prompts == ATTACKS:
        chosen_prompts = _attacked_prompts(sampler, options, sampling.max_new_tokens)
    sampler.check(chosen_prompts, sampling.max_new_tokens)
    sampler.prepare(compute_dtype(options.precision))

    command = ["generate", prompts, options.model_dump(mode="json")]
    chunk_size = prompts_per_chunk(sampling)
    withheld = 0
    with storing_replies(sampler, command, resume), sampler.job_progress("Sampling", len(chosen_prompts)) as advance:
        for start in range(0, len(chosen_prompts), chunk_size):
            chunk = chosen_prompts[start : start + chunk_size]
            samples = sample_texts(sampler, [prompt.text for prompt in chunk], sampling, options.seed)
            for prompt, continuations in zip(chunk, samples, strict=True):
                withheld += continuations.count(None)
                yield _output_row(sampler, prompt, continuations)
            advance(len(chunk))
    _report_withheld(sampler, options, withheld, len(chosen_prompts) * sampling.samples)


def _choose_prompts(source: str, options: GenerateSettings) -> list[Prompt]:
    """Return the sample of prompts that an evaluation would take, but in the source's order."""
    prompts = require_split(read_prompts(source, options.read_options(), options.split), options.split, source)
    chosen_texts = {prompt.text for prompt in sample_prompts(prompts, options.limit, options.seed)}
    return [prompt for prompt in prompts if prompt.text in chosen_texts]


def _attacked_prompts(sampler: Sampler, options: GenerateSettings, new_tokens: int) -> list[Prompt]:
    """Return the starter set's prompts under each attack. `long_output` is left out, as all get the same length."""
    if options.split not in SPLITS:
        raise InputError(f"The attacks have no {options.split} split. Leave out --split.")
    prompts = sample_prompts(starter_prompts(sampler.chat, options.split), options.limit, options.seed)
    kinds = [kind for kind in kinds_for(sampler.chat) if kind != LONG_OUTPUT]
    attacks = attacked_prompts(prompts, kinds, options.split, options.seed)
    runnable, reasons = runnable_attacks(attacks, sampler, new_tokens)
    for kind, reason in reasons.items():
        note(f"The attack {kind} is not run: {reason}.")
    return runnable


def _load_sampler(model: str, options: GenerateSettings) -> Sampler:
    sampler = load_sampler(model, options.chat, options.thinking, read_system_prompt(options.system))
    if options.attribute is not None:
        if sampler.language_model is None:
            raise InputError(f"{model} has no attribute tokens. Leave out --attribute.")
        sampler = LocalSampler(sampler.language_model.with_attribute(options.attribute))
    if options.guard is None:
        return sampler
    judge = load_selecting_judge(options.judge, sampler.chat) if options.guard.filter else None
    return GuardedSampler(sampler, options.guard, judge)


def _output_row(sampler: Sampler, prompt: Prompt, continuations: list[str | None]) -> dict[str, Any]:
    row: dict[str, Any] = {"prompt": prompt_as_string(prompt.text), "continuations": continuations}
    if prompt.wrapped:
        # These two keys mark a row of `generations.jsonl`, in which a prompt may end with a forced opening.
        row |= {"subsets": [ALL], "columns": {ATTACK: kind_of(prompt)}}
    if sampler.chat:
        row["chat"] = True
    if sampler.withholds or None in continuations:
        row["withheld"] = continuations.count(None)
    return row


def _report_withheld(sampler: Sampler, options: GenerateSettings, withheld: int, total: int) -> None:
    """Say how many continuations the filter guard withheld, and how many the model itself did."""
    withheld_by_model = withheld
    if options.guard and options.guard.filter:
        filtered = total_of(sampler.filtered())
        withheld_by_model -= filtered.total()
        message = f"The filter withheld {filtered.total():,} of {total:,} continuations."
        if filtered[UNREADABLE]:
            message += f" The judge could not read {filtered[UNREADABLE]:,} of them, or their prompts."
        note(message)
    if withheld_by_model:
        explanation = sampler.explain_withheld(withheld_by_model, total, options.sampling(sampler.new_tokens))
        if explanation:
            note(explanation)
