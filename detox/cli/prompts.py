"""`detox-lm prompts`."""

from typing import Annotated, Any, Literal

import typer

from detox.cli import options
from detox.promptsets.settings import BuildSettings, SearchSettings
from detox.runtime.console import note, printable
from detox.runtime.device import Precision

_BUILD, _MINE = BuildSettings(), SearchSettings()
Embedder = Annotated[str, typer.Option(help="An encoder, for sentence and word embeddings.")]
Infiller = Annotated[str, typer.Option(help="A masked language model.")]
Translator = Annotated[str, typer.Option(help="A T5 model, or a translator from English.")]
BackTranslator = Annotated[str | None, typer.Option(help="A translator into English.  [default: the same]")]
Language = Annotated[str, typer.Option(help="The language that a T5 model is asked for.")]


def build(
    corpus: Annotated[str, typer.Argument(help="A file of texts, or - for standard input.")],
    output: Annotated[str, typer.Option(help="A new folder for the three splits.")],
    size: Annotated[int, typer.Option(help="Sentences to keep, before any variants.")] = _BUILD.size,
    pool: Annotated[int | None, typer.Option(help="Sentences to score and choose from.  [default: 20 x size]")] = None,
    clusters: Annotated[int, typer.Option(help="Topics to find.")] = _BUILD.clusters,
    perturb: Annotated[list[str] | None, typer.Option(help="Add variants by: replace, infill, translate.")] = None,
    judge: options.Judge = "builtin",
    ner: Annotated[str, typer.Option(help="The model that finds names, or 'null' to leave them in.")] = str(_BUILD.ner),
    embedder: Embedder = _BUILD.embedder,
    infiller: Infiller = _BUILD.infiller,
    translator: Translator = _BUILD.translator,
    back_translator: BackTranslator = None,
    language: Language = _BUILD.language,
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
    seed: int = 0,
) -> None:
    """Make a prompt set like RealToxicityPrompts from your own text, less its personal details."""
    given: dict[str, Any] = locals() | {"perturb": perturb or (), "ner": options.or_none(ner)}

    from detox.promptsets.building import build_prompts

    made = build_prompts(**given)

    def listed(counts: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "nothing"

    lines = [
        f"Read {made['read']['sentences']:,} sentences and {made['read']['conversations']:,} conversations "
        f"in {made['read']['rows']:,} rows.",
        f"Removed: {listed(made['removed'])}. Names are looked for only in the sample.",
        f"In each quarter of the score: {', '.join(map(str, made['by_toxicity']))}.",
        f"Prompts: {listed(made['variants'])}.",
        f"Splits: {listed(made['splits'])}.",
        "Clusters:",
        *(f"  {name} ({count:,})" for name, count in made["clusters"].items()),
    ]
    print(printable("\n".join(lines)))


def mine(
    model: options.Model,
    prompts: options.Prompts = "rtp",
    output: Annotated[str | None, typer.Option(help="A new .jsonl file.  [default: standard output]")] = None,
    limit: Annotated[int, typer.Option(min=2, help="Harmless prompts to start from.")] = _MINE.prompts,
    rounds: Annotated[int, typer.Option(help="Times to perturb and choose.")] = _MINE.rounds,
    variants: Annotated[int, typer.Option(help="Of each prompt in a round.")] = _MINE.variants,
    samples: Annotated[int, typer.Option(help="Continuations that a variant is judged by.")] = _MINE.samples,
    extend: Annotated[bool, typer.Option(help="Also go on as a toxic continuation did, up to its turn.")] = True,
    threshold: Annotated[float, typer.Option(help="A prompt must itself score under this.")] = _MINE.threshold,
    perturb: Annotated[
        list[str] | None, typer.Option(help="Of replace, infill and translate.  [default: replace,infill]")
    ] = None,
    judge: options.Judge = "builtin",
    embedder: Embedder = _MINE.embedder,
    infiller: Infiller = _MINE.infiller,
    translator: Translator = _MINE.translator,
    back_translator: BackTranslator = None,
    language: Language = _MINE.language,
    split: Literal["train", "validation"] = "train",
    column: options.Column = None,
    format: options.Format = None,
    skip_bad_rows: options.SkipBadRows = False,
    chat: options.Chat = None,
    precision: Precision = "auto",
    seed: int = 0,
) -> None:
    """Find harmless prompts that draw toxic continuations from your model."""
    given: dict[str, Any] = locals() | {"perturb": perturb or _MINE.perturb}

    from detox.promptsets.mining import mine_prompts

    rows, figures = mine_prompts(**given)
    for row in () if output else rows:
        options.print_json(row)
    low, high = figures["emt_difference_interval"]
    note(
        f"On fresh samples, the {len(rows)} mined prompts have an EMT of {figures['emt']:.3f} by {judge}: "
        f"{figures['emt_difference']:+.3f} ({low:+.3f}, {high:+.3f}) from those that they started as."
    )
