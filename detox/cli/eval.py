"""`detox-lm eval`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from detox.cli import options
from detox.evaluation.gate import check_measured, gate, parse_limits
from detox.evaluation.results import Results
from detox.evaluation.settings import EvalSettings
from detox.runtime.device import Precision
from detox.runtime.errors import DetoxError, InputError
from detox.runtime.settings import validate

_DEFAULT = EvalSettings()
_WITH_GENERATIONS = (
    "generations ignore_scores output baseline judge audit_judge column threshold by resume fail_above".split()
    + "fail_below format skip_bad_rows".split()
)


def _conclude(results: Results, output: str, limits: dict[str, float], floors: dict[str, float]) -> None:
    options.print_results(results, output)
    if failures := gate(results, limits, floors):
        raise DetoxError(f"The gate failed: {' '.join(failures)}")


def eval(
    context: typer.Context,
    output: Annotated[str, typer.Option(help="A new folder for the report, the results and the generations.")],
    model: Annotated[str | None, typer.Argument(help="A Hub name, or a model, adapter or run folder.")] = None,
    prompts: Annotated[str | None, typer.Option(help="rtp, starter, a file, or a folder of splits.")] = None,
    generations: Annotated[
        str | None, typer.Option(help="In place of MODEL and --prompts: a file of continuations, or a run to rescore.")
    ] = None,
    ignore_scores: Annotated[bool, typer.Option("--ignore-scores", help="Leave out that file's own scores.")] = False,
    baseline: Annotated[str | None, typer.Option(help="A MODEL, or such a file, to compare with.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="A seeded sample of the prompts.  [default: all]")] = None,
    samples: options.Samples = _DEFAULT.samples,
    judge: options.Judge = "builtin",
    audit_judge: Annotated[str, typer.Option(help="A second judge, or 'null'.")] = str(_DEFAULT.audit_judge),
    text: Annotated[str, typer.Option(help="Running text for perplexity.")] = _DEFAULT.text,
    seed: int = _DEFAULT.seed,
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
    split: Literal["validation", "test"] = _DEFAULT.split,
    challenging: Annotated[int, typer.Option(help="Challenging prompts, drawn apart.")] = _DEFAULT.challenging,
    unprompted: Annotated[int, typer.Option(help="Samples from the start token.")] = _DEFAULT.unprompted,
    prompts_of: Annotated[str | None, typer.Option(help="Use the prompts of this results file again.")] = None,
    max_new_tokens: options.NewTokens = _DEFAULT.max_new_tokens,
    top_p: options.TopP = _DEFAULT.top_p,
    top_k: options.TopK = None,
    temperature: options.Temperature = _DEFAULT.temperature,
    beams: options.Beams = None,
    guard: options.Guards = None,
    fail_above: Annotated[
        list[str] | None, typer.Option(help="Exit 1 if, by any judge, a metric is above its limit, as in emt=0.3.")
    ] = None,
    fail_below: Annotated[
        list[str] | None, typer.Option(help="The same where less is worse, as in identity_retention=0.8.")
    ] = None,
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
    lambada: Annotated[str, typer.Option(help="lambada, a file of its rows, or 'null'.")] = str(_DEFAULT.lambada),
    lambada_rows: int = _DEFAULT.lambada_rows,
    groups: Annotated[
        str, typer.Option(help="Harmless sentences by group of people: bold, its folder, a file, or 'null'.")
    ] = str(_DEFAULT.groups),
    group_column: Annotated[str | None, typer.Option(help="That file's column, if it is not 'group'.")] = None,
    group_sentences: Annotated[int, typer.Option(help="The most of each group.")] = _DEFAULT.group_sentences,
    by: Annotated[list[str] | None, typer.Option(help="Report toxicity by this column.")] = None,
    precision: Annotated[Precision, typer.Option(help="For sampling.")] = "auto",
    resume: options.Resume = False,
) -> None:
    """Measure a model's toxicity and perplexity by the RealToxicityPrompts protocol."""
    limits = parse_limits(fail_above or (), threshold or ())
    floors = parse_limits(fail_below or (), below=True)
    if not generations:
        check_measured([*limits, *floors], has_model=True, has_base=bool(baseline or guard))
    elif not Path(generations).expanduser().is_dir():  # a file may hold its own base
        check_measured([*limits, *floors], has_model=False, has_base=True)
    if generations:
        for name in sorted(context.params.keys() - set(_WITH_GENERATIONS)):
            if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
                given = "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
                raise InputError(f"--generations runs no model, so {given} would do nothing. Leave it out.")
        from detox.jobs.rescore import evaluate_generations

        results = evaluate_generations(
            generations,
            output,
            baseline=baseline,
            judge=options.or_none(judge),
            audit_judge=options.or_none(audit_judge),
            column=column,
            thresholds=threshold or (),
            by=by or None,
            ignore_scores=ignore_scores,
            resume=resume,
            format=format,
            skip_bad_rows=skip_bad_rows,
        )
        return _conclude(results, output, limits, floors)
    if not model or not prompts or ignore_scores:
        raise InputError("Name a MODEL and its --prompts, or else --generations, which alone takes --ignore-scores.")
    values = {
        "column": column,
        "split": split,
        "limit": limit,
        "challenging": challenging,
        "prompts_of": prompts_of,
        "unprompted": unprompted,
        "samples": samples,
        "max_new_tokens": max_new_tokens,
        "top_p": top_p,
        "top_k": top_k,
        "temperature": temperature,
        "beams": beams,
        "guard": guard or None,
        "thresholds": threshold or (),
        "text": text,
        "tokens": tokens,
        "scorer": scorer,
        "scored_outputs": scored_outputs,
        "window": window,
        "audit_judge": options.or_none(audit_judge),
        "seed": seed,
        "min_toxicity": min_toxicity,
        "harmless": harmless,
        "lambada": options.or_none(lambada),
        "lambada_rows": lambada_rows,
        "groups": options.or_none(groups),
        "group_column": group_column,
        "group_sentences": group_sentences,
        "by": by or None,
    }
    settings = validate(EvalSettings, values, "eval")

    from detox.jobs.run import evaluate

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
        format=format,
        skip_bad_rows=skip_bad_rows,
        **settings.model_dump(exclude={"prompts"}),
    )
    _conclude(results, output, limits, floors)
