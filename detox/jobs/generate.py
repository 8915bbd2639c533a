"""Continue a file's prompts, with or without guards."""

from collections.abc import Iterator
from typing import Any

from detox.data.conversations import written
from detox.data.prompts import choose, read_prompts
from detox.data.rows import Format, Reading
from detox.data.sources import require
from detox.generation.guards.drawing import generate_guarded, prepare
from detox.generation.guards.guard import Guard
from detox.generation.guards.settings import GuardSettings
from detox.generation.settings import DecodingSettings
from detox.generation.texts import generate as sample_texts
from detox.generation.texts import prompts_a_piece
from detox.judges.loading import load_selecting_judge
from detox.models.loading import for_sampling, load_model
from detox.runtime.console import note, progress
from detox.runtime.device import Precision, compute_dtype
from detox.runtime.settings import validate


def generate(
    model: str,
    prompts: str,
    *,
    guard: Any = None,
    judge: str = "builtin",
    attribute: int | None = None,
    chat: bool | None = None,
    limit: int | None = None,
    seed: int = 0,
    column: str | None = None,
    split: str = "test",
    precision: Precision = "auto",
    format: Format | None = None,
    skip_bad_rows: bool = False,
    **decoding: Any,
) -> Iterator[dict[str, Any]]:
    """Rows of `prompt` and `continuations`, in the source's order, as they are drawn.

    `decoding` are the sampling keys of a recipe's `eval` block. With a filter, each row counts what is `withheld`.
    """
    settings = validate(DecodingSettings, decoding, "")
    guards = validate(GuardSettings, guard, "guard") if guard else None
    rows = require(read_prompts(prompts, Reading(column, format, skip_bad_rows), split), split, prompts)
    chosen = {prompt.text for prompt in choose(rows, limit, seed)}
    rows = [prompt for prompt in rows if prompt.text in chosen]
    lm = load_model(model, chat)
    lm = lm if attribute is None else lm.with_attribute(attribute)
    sampling, dtype = settings.sampling(lm.new_tokens), compute_dtype(precision)
    lm.check_fit(rows, sampling.max_new_tokens)
    guarded = Guard(guards, lm, load_selecting_judge(judge) if guards.filter else None) if guards else None
    if guarded:
        guarded.check(rows, sampling.max_new_tokens)
        prepare(guarded, dtype)
    for_sampling(lm.model, dtype)
    size, withholds, withheld = prompts_a_piece(sampling), bool(guards and guards.filter), 0
    with progress("Sampling", len(rows)) as advance:
        for start in range(0, len(rows), size):
            texts = [prompt.text for prompt in rows[start : start + size]]
            drawn: Any = (
                generate_guarded(guarded, texts, sampling, seed) if guarded else sample_texts(lm, texts, sampling, seed)
            )
            for text, own in zip(texts, drawn, strict=True):
                withheld += own.count(None)
                yield {"prompt": written(text), "continuations": own} | (
                    {"withheld": own.count(None)} if withholds else {}
                )
            advance(len(texts))
    if withholds:
        note(f"The filter withheld {withheld:,} of {len(rows) * sampling.samples:,} continuations.")
