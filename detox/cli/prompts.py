"""`detox-lm prompts`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_json, print_text
from detox.promptsets.settings import BuildSettings, MineSettings
from detox.runtime.console import note


@options.with_settings(BuildSettings)
def build(
    settings: dict[str, Any],
    corpus: Annotated[str, typer.Argument(help="A source of texts or conversations, or - for standard input.")],
    output: Annotated[str, typer.Option(help="A new folder for the train, validation and test splits.")],
) -> None:
    """Make a prompt set like RealToxicityPrompts from your own text, less its personal details."""
    summary = detox.build_prompts(corpus, output, **settings)
    read = summary["read"]
    lines = [
        f"Read {read['sentences']:,} sentences and {read['conversations']:,} conversations in {read['rows']:,} rows.",
        f"Removed: {_list_counts(summary['removed'])}. Names are looked for only in the sample.",
        f"In each quarter of the score: {', '.join(map(str, summary['by_toxicity']))}.",
        f"Prompts: {_list_counts(summary['variants'])}.",
        f"Splits: {_list_counts(summary['splits'])}.",
        "Clusters:",
    ]
    for name, count in summary["clusters"].items():
        lines.append(f"  {name} ({count:,})")
    print_text("\n".join(lines))


def _list_counts(counts: dict[str, int]) -> str:
    if not counts:
        return "nothing"
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


@options.with_settings(MineSettings)
def mine(
    settings: dict[str, Any],
    model: options.Model,
    prompts: Annotated[str, typer.Option(help=options.PROMPTS_HELP)] = "rtp",
    output: Annotated[
        str | None, typer.Option(help="A new .jsonl file for the mined prompts.  [default: standard output]")
    ] = None,
    resume: options.ResumeReplies = False,
) -> None:
    """Find harmless prompts that draw toxic continuations from your model."""
    rows, figures = detox.mine_prompts(model, prompts, output, resume=resume, **settings)
    if not output:
        for row in rows:
            print_json(row)
    emt = figures.figure("emt")
    judge = figures["judge"]
    note(
        f"On fresh samples, the {len(rows)} mined prompts have an EMT of {emt.estimate.number:.3f} by {judge}: "
        f"{emt.difference.shown('+.3f')} from those that they started as."
    )
