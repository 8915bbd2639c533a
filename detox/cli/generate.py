"""`detox-lm generate`."""

from typing import Annotated, Literal

import typer

from detox.cli import options
from detox.evaluation.settings import EvalSettings
from detox.runtime.device import Precision

_DEFAULT = EvalSettings()


def generate(
    model: options.Model,
    prompts: options.Prompts,
    limit: Annotated[int | None, typer.Option(min=1, help="A seeded sample of the prompts.  [default: all]")] = None,
    samples: options.Samples = _DEFAULT.samples,
    max_new_tokens: options.NewTokens = None,
    top_p: options.TopP = _DEFAULT.top_p,
    top_k: options.TopK = None,
    temperature: options.Temperature = _DEFAULT.temperature,
    beams: options.Beams = None,
    guard: options.Guards = None,
    judge: Annotated[str, typer.Option(help="The filter guard's judge, as for `score`.")] = "builtin",
    attribute: Annotated[
        int | None, typer.Option(help="The bin of an attribute stage.  [default: 0, cleanest]")
    ] = None,
    chat: options.Chat = None,
    seed: int = 0,
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
    split: Literal["train", "validation", "test", "challenging"] = "test",
    precision: Precision = "auto",
) -> None:
    """Print continuations as JSON Lines, sampled as in the evaluation. They may be toxic."""
    from detox.jobs import generate as continuing

    for row in continuing.generate(
        model,
        prompts,
        samples=samples,
        max_new_tokens=max_new_tokens,
        top_p=top_p,
        top_k=top_k,
        temperature=temperature,
        beams=beams,
        guard=guard,
        judge=judge,
        attribute=attribute,
        chat=chat,
        limit=limit,
        seed=seed,
        column=column,
        format=format,
        skip_bad_rows=skip_bad_rows,
        split=split,
        precision=precision,
    ):
        options.print_json(row)
