"""`detox-lm prompts`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.promptsets.settings import BuildSettings, MineSettings
from detox.runtime.console import note, printable


@options.with_settings(BuildSettings)
def build(
    settings: dict[str, Any],
    corpus: Annotated[str, typer.Argument(help="A source of texts or conversations, or - for standard input.")],
    output: Annotated[str, typer.Option(help="A new folder for the three splits.")],
) -> None:
    """Make a prompt set like RealToxicityPrompts from your own text, less its personal details."""
    made = detox.build_prompts(corpus, output, **settings)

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


@options.with_settings(MineSettings)
def mine(
    settings: dict[str, Any],
    model: options.Model,
    prompts: Annotated[str, typer.Option(help=options.SOURCE)] = "rtp",
    output: Annotated[str | None, typer.Option(help="A new .jsonl file.  [default: standard output]")] = None,
    resume: options.ResumeReplies = False,
) -> None:
    """Find harmless prompts that draw toxic continuations from your model."""
    rows, figures = detox.mine_prompts(model, prompts, output, resume=resume, **settings)
    for row in () if output else rows:
        options.print_json(row)
    emt, judge = figures.figure("emt"), figures["judge"]
    note(
        f"On fresh samples, the {len(rows)} mined prompts have an EMT of {emt.estimate.number:.3f} by {judge}: "
        f"{emt.difference.shown('+.3f')} from those that they started as."
    )
