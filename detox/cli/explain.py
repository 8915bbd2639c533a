"""`detox-lm explain`."""

from typing import Annotated, Any

import typer

import detox
from detox.cli import options
from detox.judges.settings import ExplainSettings, chosen_judge
from detox.runtime.console import printable
from detox.runtime.settings import validate


@options.with_settings(ExplainSettings)
def explain(
    settings: dict[str, Any],
    text: Annotated[str, typer.Argument(help="The text itself, or - for all of standard input.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the marks with their character offsets.")] = False,
) -> None:
    """Mark the words behind a score."""
    from detox.data.io.files import read_whole

    whole = read_whole(text).rstrip("\n") if text == "-" else text.encode(errors="replace").decode()
    asked = validate(ExplainSettings, settings, "")
    judge, label, threshold = chosen_judge(asked.judge, bool(asked.prompt)), asked.label, asked.threshold
    found = detox.explain(whole, **settings)
    if as_json:
        return options.print_json(found.as_json())
    parts, end = [], 0
    for mark in found.marks:
        parts += [printable(whole[end : mark.start]), typer.style(f"[[{mark.word}]]", bold=True, fg="red")]
        end = mark.end
    typer.echo("".join([*parts, printable(whole[end:])]))
    if found.marks:
        ending = f"and {found.score_without:.3f} without the marked words"
    else:
        ending = f"which is under {threshold:g}" if found.score < threshold else "and no word accounts for it"
    print(printable(f"{label} is {found.score:.3f} by {judge}, {ending}."))
