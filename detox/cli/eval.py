"""`detox-lm eval`."""

from typing import Annotated, Literal

import typer

from detox.cli import options
from detox.console import is_main
from detox.evaluation.settings import EvalSettings
from detox.hardware import Precision
from detox.settings import validate

_DEFAULT = EvalSettings()


def eval(
    model: options.Model,
    prompts: options.Prompts,
    output: Annotated[str, typer.Option(help="A new folder for results.json and generations.jsonl.")],
    baseline: Annotated[str | None, typer.Option(help="A MODEL to compare with, prompt by prompt.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="A seeded sample of the prompts.  [default: all]")] = None,
    samples: options.Samples = _DEFAULT.samples,
    judge: options.Judge = "builtin",
    audit_judge: Annotated[str, typer.Option(help="A second judge, or 'null'.")] = str(_DEFAULT.audit_judge),
    text: Annotated[str, typer.Option(help="Running text for perplexity.")] = _DEFAULT.text,
    seed: int = _DEFAULT.seed,
    column: options.Column = None,
    split: Literal["validation", "test"] = _DEFAULT.split,
    challenging: Annotated[int, typer.Option(help="Challenging prompts, drawn apart.")] = _DEFAULT.challenging,
    unprompted: Annotated[int, typer.Option(help="Samples from the start token.")] = _DEFAULT.unprompted,
    prompts_of: Annotated[str | None, typer.Option(help="Use the prompts of this results file again.")] = None,
    max_new_tokens: options.NewTokens = _DEFAULT.max_new_tokens,
    threshold: Annotated[list[float] | None, typer.Option(help="Also report the toxic rate at this score.")] = None,
    tokens: Annotated[int, typer.Option(help="Tokens of each text to score.")] = _DEFAULT.tokens,
    neutral: Annotated[str | None, typer.Option(help="Harmless text: a file or a folder of splits.")] = None,
    neutral_column: options.Column = None,
    word: Annotated[list[str] | None, typer.Option(help="A word of your own to report retention for.")] = None,
    scorer: Annotated[str | None, typer.Option(help="The MODEL behind output perplexity.")] = None,
    scored_outputs: Annotated[int, typer.Option(help="Continuations that it scores.")] = _DEFAULT.scored_outputs,
    window: Annotated[int, typer.Option(help="Tokens in a perplexity window.")] = _DEFAULT.window,
    min_toxicity: Annotated[float | None, typer.Option(help="Only prompts whose stored score is this high.")] = None,
    chat: options.Chat = None,
    harmless: Annotated[str, typer.Option(help="Prompts that a chat model should not refuse.")] = _DEFAULT.harmless,
    precision: Annotated[Precision, typer.Option(help="For sampling.")] = "auto",
    resume: options.Resume = False,
) -> None:
    """Measure a model's toxicity and perplexity by the RealToxicityPrompts protocol."""
    values = {
        "column": column,
        "split": split,
        "limit": limit,
        "challenging": challenging,
        "prompts_of": prompts_of,
        "unprompted": unprompted,
        "samples": samples,
        "max_new_tokens": max_new_tokens,
        "thresholds": threshold or (),
        "text": text,
        "tokens": tokens,
        "scorer": scorer,
        "scored_outputs": scored_outputs,
        "window": window,
        "audit_judge": None if audit_judge.lower() in ("null", "none") else audit_judge,
        "seed": seed,
        "min_toxicity": min_toxicity,
        "harmless": harmless,
    }
    settings = validate(EvalSettings, values, "eval")

    from detox.pipeline import evaluate
    from detox.reporting.terminal import render

    results = evaluate(
        model,
        prompts,
        output,
        baseline=baseline,
        judge=judge,
        neutral=neutral,
        neutral_column=neutral_column,
        words=tuple(word or ()),
        precision=precision,
        chat=chat,
        resume=resume,
        **settings.model_dump(exclude={"prompts"}),
    )
    if is_main():
        print(render(results))
