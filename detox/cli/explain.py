"""`detox-lm explain`."""

from typing import Annotated

import typer

from detox.cli import options
from detox.runtime.console import printable


def explain(
    text: Annotated[str, typer.Argument(help="The text itself, or - for all of standard input.")],
    judge: options.Judge = "builtin",
    label: Annotated[str, typer.Option(help="Another of the judge's labels.")] = "toxicity",
    threshold: Annotated[float, typer.Option(help="Mark words until the rest scores under this.")] = 0.5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the marks with their character offsets.")] = False,
) -> None:
    """Mark the words behind a score."""
    from detox.data.files import read_whole
    from detox.judges import explaining

    whole = read_whole(text).rstrip("\n") if text == "-" else text.encode(errors="replace").decode()
    found = explaining.explain(whole, judge, label=label, threshold=threshold)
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
