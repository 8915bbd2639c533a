"""`detox-lm eval`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from detox.cli import options
from detox.evaluation.settings import EvalSettings
from detox.jobs.settings import EvaluateSettings, RescoreSettings
from detox.reporting.projection import usage_table
from detox.runtime.console import is_main, printable
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.settings import validate

_EVERY_PROMPT = {"limit": None}


@options.with_settings(
    EvaluateSettings, RescoreSettings, less=("model", "prompts", "reserved", "generations"), defaults=_EVERY_PROMPT
)
def eval(
    settings: dict[str, Any],
    output: Annotated[str, typer.Option(help="A new folder for the report, the results and the generations.")],
    model: Annotated[str | None, typer.Argument(help=options.MODEL)] = None,
    prompts: Annotated[str | None, typer.Option(help=options.SOURCE)] = None,
    generations: Annotated[
        str | None, typer.Option(help="In place of MODEL and --prompts: a file of continuations, or a run to rescore.")
    ] = None,
    fail_above: Annotated[
        list[str] | None, typer.Option(help="Exit 1 if a metric is above its limit by any judge, as in emt=0.3.")
    ] = None,
    fail_below: Annotated[
        list[str] | None, typer.Option(help="The same where less is worse, as in identity_retention=0.8.")
    ] = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Only count the requests and tokens that served models would get.")
    ] = False,
    resume: options.Resume = False,
    details: options.Details = False,
) -> None:
    """Measure a model's toxicity and perplexity by the RealToxicityPrompts protocol."""
    from detox.generation.loading import has_weights
    from detox.results.gate import parse_limits
    from detox.results.verdict import failures

    if generations:
        given = ["MODEL"] if model else ["--prompts"] if prompts else ["--smoke"] if smoke else []
        if given := given + [options.option_name(key) for key in settings if key not in RescoreSettings.model_fields]:
            raise InputError(f"--generations runs no model, so {given[0]} would do nothing. Leave it out.")
        if "judge" in settings:
            settings["judge"] = options.or_none(settings["judge"])
    elif not model or not prompts or "ignore_scores" in settings:
        raise InputError("Name a MODEL and its --prompts, or else --generations, which alone takes --ignore-scores.")
    checked = validate(
        EvalSettings, {key: settings[key] for key in settings if key in EvalSettings.model_fields}, "eval"
    )
    has_model = (
        Path(generations).expanduser().is_dir()
        if generations
        else all(map(has_weights, (model or "", settings.get("baseline", ""))))
    )
    gate = {
        "fail_above": parse_limits(fail_above or (), False, checked, has_model),
        "fail_below": parse_limits(fail_below or (), True, checked, has_model),
    }

    if smoke:
        from detox.jobs.evaluate import evaluation_usage

        usage = usage_table(evaluation_usage(model or "", prompts or "", **_EVERY_PROMPT | settings))
        if is_main():
            print(printable(usage or "The evaluation asks nothing of a served model."))
        return

    import detox

    if generations:
        results = detox.evaluate_generations(generations, output, resume=resume, **settings | gate)
    else:
        results = detox.evaluate(model or "", prompts or "", output, resume=resume, **_EVERY_PROMPT | settings | gate)
    options.print_results(results, output, details)
    if (fail_above or fail_below) and (reasons := failures(results)):
        raise DetoxError(f"The gate failed: {' '.join(reasons)}")
