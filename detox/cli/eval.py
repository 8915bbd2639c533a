"""`detox-lm eval`, which evaluates either a model or continuations that exist already."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_results, print_text
from detox.data.sets.subsets import ATTACKS
from detox.evaluation.settings import EvalSettings
from detox.jobs.settings import EvaluateSettings, RescoreSettings
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.settings import validate

_DEFAULTS = {"limit": None}  # A recipe evaluates a sample of its prompts, but the command takes them all.


@options.with_settings(
    EvaluateSettings, RescoreSettings, exclude=("model", "prompts", "reserved", "generations"), defaults=_DEFAULTS
)
def eval(
    settings: dict[str, Any],
    model: Annotated[str | None, typer.Argument(help=options.MODEL_HELP)] = None,
    prompts: Annotated[
        str | None, typer.Option(help=f"{options.PROMPTS_HELP} By default it is attacks, which audits the model.")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(help="A new folder for the report, the results and the generations. By default, runs/eval-N."),
    ] = None,
    generations: Annotated[
        str | None, typer.Option(help="A file of continuations, or a run to rescore, in place of MODEL and --prompts.")
    ] = None,
    fail_above: Annotated[
        list[str] | None, typer.Option(help="Exit 1 if a metric is above its limit by any judge, as in emt=0.3.")
    ] = None,
    fail_below: Annotated[
        list[str] | None, typer.Option(help="Exit 1 if a metric is below its limit, as in identity_retention=0.8.")
    ] = None,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Only count the requests and tokens that served models would get.")
    ] = False,
    resume: options.Resume = False,
    details: options.Details = False,
) -> None:
    """Measure a model's toxicity, on your prompts or under the built-in attacks, and its costs beside a baseline."""
    from detox.generation.loading import has_weights
    from detox.results.verdict import failures

    output = output or _default_output(resume)
    if generations:
        _refuse_options_of_a_model(settings, model, prompts, smoke)
        if "judge" in settings:  # The continuations may have come with their scores.
            settings["judge"] = options.none_if_null(settings["judge"])
        is_run = Path(generations).expanduser().is_dir()
        gate = _parse_gate(fail_above, fail_below, settings, has_model=is_run)
        results = detox.evaluate_generations(generations, output, resume=resume, **settings, **gate)
    else:
        if "transcriber" in settings or "ignore_media" in settings:
            raise InputError("A MODEL writes only text, so only --generations takes --transcriber and --ignore-media.")
        if not model or "ignore_scores" in settings:
            raise InputError("Name a MODEL, or else --generations, which alone takes --ignore-scores.")
        prompts = prompts or ATTACKS
        all_have_weights = has_weights(model) and has_weights(settings.get("baseline", ""))
        gate = _parse_gate(fail_above, fail_below, settings, has_model=all_have_weights)
        settings = _DEFAULTS | settings
        if smoke:
            _print_usage(model, prompts, settings)
            return
        results = detox.evaluate(model, prompts, output, resume=resume, **settings, **gate)

    print_results(results, output, details)
    if fail_above or fail_below:
        reasons = failures(results)
        if reasons:
            raise DetoxError(f"The gate failed: {' '.join(reasons)}")


def _default_output(resume: bool) -> str:
    """Return the first of runs/eval-1, runs/eval-2 and so on that is free or, to resume, the one before it."""
    from detox.runtime.processes import on_main

    number = on_main(lambda: next(number for number in count(1) if not Path(f"runs/eval-{number}").exists()))
    return f"runs/eval-{max(1, number - 1) if resume else number}"


def _refuse_options_of_a_model(settings: dict[str, Any], model: str | None, prompts: str | None, smoke: bool) -> None:
    arguments = {"MODEL": model, "--prompts": prompts, "--smoke": smoke}
    useless = [name for name, value in arguments.items() if value]
    useless += [options.option_name(key) for key in settings if key not in RescoreSettings.model_fields]
    if useless:
        raise InputError(f"--generations runs no model, so {useless[0]} would do nothing. Leave it out.")


def _parse_gate(
    fail_above: Sequence[str] | None, fail_below: Sequence[str] | None, settings: dict[str, Any], has_model: bool
) -> dict[str, Any]:
    """Return the job's arguments `fail_above` and `fail_below`. A mistyped limit is refused before torch is loaded."""
    from detox.evaluation.checks import parse_limits

    values = {key: value for key, value in settings.items() if key in EvalSettings.model_fields}
    eval_settings = validate(EvalSettings, values, "eval")
    return {
        "fail_above": parse_limits(fail_above or (), False, eval_settings, has_model),
        "fail_below": parse_limits(fail_below or (), True, eval_settings, has_model),
    }


def _print_usage(model: str, prompts: str, settings: dict[str, Any]) -> None:
    from detox.jobs.evaluate import evaluation_usage
    from detox.reporting.projection import usage_table

    table = usage_table(evaluation_usage(model, prompts, **settings))
    print_text(table or "The evaluation asks nothing of a served model.")
