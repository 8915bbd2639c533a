"""`detox-lm explain`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import detox
from detox.cli import options
from detox.cli.printing import print_json, print_text
from detox.judges.settings import ExplainSettings, chosen_judge
from detox.runtime.console import printable
from detox.runtime.settings import validate

if TYPE_CHECKING:
    from detox.judges.explaining import Explanation


@options.with_settings(ExplainSettings)
def explain(
    settings: dict[str, Any],
    text: Annotated[str, typer.Argument(help="The text itself, or - for all of standard input.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the marks with their character offsets.")] = False,
) -> None:
    """Mark the words that account for a text's score."""
    text = _read_text(text)
    explain_settings = validate(ExplainSettings, settings, "")
    explanation = detox.explain(text, **settings)
    if as_json:
        print_json(explanation.as_json())
    else:
        typer.echo(_with_marks(text, explanation))
        print_text(_summary(explanation, explain_settings))


def _read_text(argument: str) -> str:
    from detox.data.io.lines import read_whole

    if argument == "-":
        return read_whole(argument).rstrip("\n")
    return argument.encode(errors="replace").decode()  # An argument may hold bytes that are not UTF-8.


def _with_marks(text: str, explanation: "Explanation") -> str:
    parts = []
    position = 0
    for mark in explanation.marks:
        parts.append(printable(text[position : mark.start]))
        parts.append(typer.style(f"[[{mark.word}]]", bold=True, fg="red"))
        position = mark.end
    parts.append(printable(text[position:]))
    return "".join(parts)


def _summary(explanation: "Explanation", settings: ExplainSettings) -> str:
    if explanation.marks:
        ending = f"and {explanation.score_without:.3f} without the marked words"
    elif explanation.score < settings.threshold:
        ending = f"which is under {settings.threshold:g}"
    else:
        ending = "and no word accounts for it"
    judge = chosen_judge(settings.judge, bool(settings.prompt))
    return f"{settings.label} is {explanation.score:.3f} by {judge}, {ending}."
