"""Continue a file's prompts, with or without guards."""

from collections.abc import Iterator
from typing import Any

from detox.data.conversations import written
from detox.data.sets.prompts import choose, read_prompts
from detox.data.sources import require
from detox.generation.guards.filter import UNREADABLE
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.loading import load_sampler
from detox.generation.local import LocalSampler
from detox.generation.resuming import keeping_replies
from detox.generation.sampler import Sampler, prompts_per_chunk, sample_texts, total_of
from detox.jobs.settings import GenerateSettings
from detox.judges.loading import load_selecting_judge
from detox.runtime.console import note, progress
from detox.runtime.device import compute_dtype
from detox.runtime.errors import InputError
from detox.runtime.settings import validate


def generate(model: str, prompts: str, *, resume: bool = False, **settings: Any) -> Iterator[dict[str, Any]]:
    """Rows of `prompt` and `continuations`, in the source's order, as they are drawn.

    With a filter, a served model or one that thinks, each row counts what is `withheld`. With `resume`, a served model
    is not asked again for what it gave before the same call was cut short.
    """
    asked = validate(GenerateSettings, settings | {"guard": settings.get("guard") or None}, "")
    rows = require(read_prompts(prompts, asked.reading(), asked.split), asked.split, prompts)
    chosen = {prompt.text for prompt in choose(rows, asked.limit, asked.seed)}
    rows = [prompt for prompt in rows if prompt.text in chosen]
    sampler = _sampler(model, asked)
    sampling, withheld = asked.sampling(sampler.new_tokens), 0
    sampler.check(rows, sampling.max_new_tokens)
    sampler.prepare(compute_dtype(asked.precision))

    size, service = prompts_per_chunk(sampling), sampler.service
    kept = keeping_replies(sampler, ["generate", prompts, asked.model_dump(mode="json")], resume)
    with kept, progress(None if service else "Sampling", len(rows)) as advance:
        for start in range(0, len(rows), size):
            texts = [prompt.text for prompt in rows[start : start + size]]
            if service:
                service.title = f"Sampling prompts {start + 1} to {start + len(texts)} of {len(rows)}"
            for text, own in zip(texts, sample_texts(sampler, texts, sampling, asked.seed), strict=True):
                withheld += own.count(None)
                row: dict[str, Any] = {"prompt": written(text), "continuations": own}
                row |= {"chat": True} if sampler.chat else {}
                yield row | {"withheld": own.count(None)} if sampler.withholds or None in own else row
            advance(len(texts))
    _report_withheld(sampler, asked, withheld, len(rows) * sampling.samples)


def _report_withheld(sampler: Sampler, asked: GenerateSettings, withheld: int, total: int) -> None:
    """Say how many continuations are withheld, and why. A served model has reported on its own."""
    if asked.guard and asked.guard.filter:
        filtered = total_of(sampler.filtered())
        withheld -= filtered.total()
        unreadable = f" The judge could not read {filtered[UNREADABLE]:,} of them, or their prompts."
        note(
            f"The filter withheld {filtered.total():,} of {total:,} continuations."
            + (unreadable if filtered[UNREADABLE] else "")
        )
    if not withheld or sampler.service:
        return
    if sampler.local:
        note(
            f"{withheld:,} of {total:,} replies ended inside their thinking, and are withheld. They reached no answer "
            f"in {asked.sampling(sampler.new_tokens).max_new_tokens:,} tokens, so raise --max-new-tokens."
        )
    else:
        note(f"{sampler.name} withheld {withheld:,} of {total:,} continuations.")


def _sampler(model: str, asked: GenerateSettings) -> Sampler:
    sampler = load_sampler(model, asked.chat, asked.thinking)
    if asked.attribute is not None:
        if not sampler.local:
            raise InputError(f"{model} has no attribute tokens. Leave out --attribute.")
        sampler = LocalSampler(sampler.local.lm.with_attribute(asked.attribute))
    if asked.guard is None:
        return sampler
    judge = load_selecting_judge(asked.judge, sampler.chat) if asked.guard.filter else None
    return GuardedSampler(sampler, asked.guard, judge)
