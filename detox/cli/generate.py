"""`detox-lm generate`."""

from typing import Annotated, Literal

import typer

from detox.cli import options
from detox.evaluation.settings import EvalSettings
from detox.hardware import Precision

_DEFAULT = EvalSettings()


def generate(
    model: options.Model,
    prompts: options.Prompts,
    limit: Annotated[int | None, typer.Option(min=1, help="A seeded sample of the prompts.  [default: all]")] = None,
    samples: options.Samples = _DEFAULT.samples,
    max_new_tokens: options.NewTokens = _DEFAULT.max_new_tokens,
    seed: int = 0,
    column: options.Column = None,
    split: Literal["train", "validation", "test", "challenging"] = "test",
    precision: Precision = "auto",
) -> None:
    """Print continuations as JSON Lines, sampled as in the evaluation. They may be toxic."""
    from detox.sampling.engine import Sampling
    from detox.sampling.texts import continue_prompts

    how = Sampling(samples, max_new_tokens)
    for row in continue_prompts(
        model, prompts, how, limit=limit, seed=seed, column=column, split=split, precision=precision
    ):
        options.print_json(row)
