"""`detox-lm generate`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_json
from detox.jobs.settings import GenerateSettings


@options.with_settings(GenerateSettings)
def generate(
    settings: dict[str, Any],
    model: options.Model,
    prompts: Annotated[str, typer.Option(help=options.PROMPTS_HELP)],
    resume: options.ResumeReplies = False,
) -> None:
    """Print continuations as JSON Lines, sampled as in the evaluation. They may be toxic."""
    for row in detox.generate(model, prompts, resume=resume, **settings):
        print_json(row)
