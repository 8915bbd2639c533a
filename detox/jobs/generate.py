"""Continue a file's prompts, with or without guards."""

from collections.abc import Iterator
from typing import Any

from detox.data.conversations import written
from detox.data.prompts import choose, read_prompts
from detox.data.sources import require
from detox.generation.guards.guarded import GuardedSampler
from detox.generation.loading import load_sampler
from detox.generation.local import LocalSampler
from detox.generation.resuming import keeping_replies
from detox.generation.sampler import Sampler, prompts_per_chunk, sample_texts
from detox.jobs.settings import GenerateSettings
from detox.judges.loading import load_selecting_judge
from detox.runtime.console import note, progress
from detox.runtime.device import compute_dtype
from detox.runtime.errors import InputError
from detox.runtime.settings import validate


def generate(model: str, prompts: str, *, resume: bool = False, **settings: Any) -> Iterator[dict[str, Any]]:
    """Rows of `prompt` and `continuations`, in the source's order, as they are drawn.

    With a filter or a served model, each row counts what is `withheld`. With `resume`, a served model is not asked
    again for what it gave before the same call was cut short.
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
                yield row | {"withheld": own.count(None)} if sampler.withholds else row
            advance(len(texts))
    if sampler.withholds and (not service or (asked.guard and asked.guard.filter)):
        note(f"The filter withheld {withheld:,} of {len(rows) * sampling.samples:,} continuations.")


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
