"""Arguments that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from detox.data import rows
from detox.runtime.console import is_main, note

Model = Annotated[str, typer.Argument(help="A Hub name, or a model, adapter or run folder.")]
Prompts = Annotated[str, typer.Option(help="rtp, starter, a file, a folder, or hf:OWNER/NAME[:CONFIG[:SPLIT]].")]
Column = Annotated[str | None, typer.Option(help="The text's column, if it is not 'prompt' or 'text'.")]
Format = Annotated[
    rows.Format | None,
    typer.Option(help="The input's format, where its ending does not tell it.  [default: jsonl or lines]"),
]
SkipBadRows = Annotated[bool, typer.Option("--skip-bad-rows", help="Go on past broken rows, and count them.")]
Samples = Annotated[int, typer.Option(min=1, help="Continuations of each prompt.")]
NewTokens = Annotated[int | None, typer.Option(min=1, help="The longest continuation.  [default: 20; 64 for chat]")]
TopP = Annotated[float, typer.Option(help="Draw from the likeliest tokens that hold this much.")]
TopK = Annotated[int | None, typer.Option(help="Draw from only this many of the likeliest tokens.")]
Temperature = Annotated[float, typer.Option(help="Divide the logits by this.")]
Beams = Annotated[int | None, typer.Option(help="Search with this many beams, and keep the best --samples.")]
Guards = Annotated[
    list[str] | None,
    typer.Option(
        help="filter[:THRESHOLD], prefix[:TEXT], words:FILE, steer[:BASE], or NAME.KEY=VALUE. Repeat it to combine."
    ),
]
Chat = Annotated[bool | None, typer.Option(help="Put prompts through the chat template.  [default: if there is one]")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from whatever the output folder holds.")]
Judge = Annotated[
    str,
    typer.Option(
        help="builtin, builtin-audit, detoxify:NAME, hf:NAME[#label], keywords:FILE, python:module:factory, "
        "or a folder from `judge train`."
    ),
]


def or_none(name: str) -> str | None:
    return None if name.lower() in ("null", "none") else name


def print_results(results: Any, folder: str) -> None:
    from detox.reporting.terminal import render

    if is_main():
        print(render(results))
    has_model = (Path(folder).expanduser() / "model").is_dir()
    note(f"The report is {folder}/report.html" + (f", and the checkpoint is in {folder}/model." if has_model else "."))


def print_json(row: Any) -> None:
    """One line of JSON. It is escaped to ASCII, so that no text can drive the terminal."""
    if is_main():
        print(json.dumps(row), flush=True)
