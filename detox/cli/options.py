"""A command's options, made from the settings that declare them, and what several commands print."""

import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from pydantic import BaseModel

from detox.runtime.console import is_main, printable
from detox.runtime.errors import DetoxError
from detox.runtime.schema import Setting, settings_of

if TYPE_CHECKING:
    from detox.results.stored import Results

Command = Callable[..., None]
MODEL = "A Hub name; a model, adapter or run folder; openai:NAME[@URL]; or python:module:Class."
Model = Annotated[str, typer.Argument(help=MODEL)]
SOURCE = "rtp, starter, a file, a folder, or hf:OWNER/NAME[:CONFIG[:SPLIT]]."
Resume = Annotated[bool, typer.Option("--resume", help="Go on from whatever the output folder holds.")]
ResumeReplies = Annotated[
    bool, typer.Option("--resume", help="Keep the replies that a served model gave before this command was cut short.")
]
Details = Annotated[bool, typer.Option("--details", help="Print every table, after the summary.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")]

_SINGULAR = {"thresholds": "threshold", "words": "word", "terms": "term", "labels": "label", "evaluators": "evaluator"}
_TYPES: dict[str, Any] = {"integer": int, "number": float, "string": str, "array": list[str], "block": list[str]}


def option_name(key: str) -> str:
    """An option that takes a list is repeated, and so has the singular."""
    return f"--{_SINGULAR.get(key, key).replace('_', '-')}"


def with_settings(
    *kinds: type[BaseModel], less: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Callable[[Command], Command]:
    """Give a command an option for each setting. Its parameter `settings` gets those that the user has given.

    `defaults` are the command's own, where they differ from those of the settings.
    """
    declared: dict[str, Setting] = {}
    for setting in (setting for kind in kinds for setting in settings_of(kind) if setting.key not in less):
        declared.setdefault(setting.key, setting._replace(default=(defaults or {}).get(setting.key, setting.default)))

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**given: Any) -> None:
            values = {key: given.pop(key) for key in declared}
            settings = {key: _value(declared[key], value) for key, value in values.items() if value not in (None, [])}
            command(**given, settings=settings)

        own = [one for one in inspect.signature(command).parameters.values() if one.name != "settings"]
        parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in own] + list(map(_parameter, declared.values()))
        call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call.__annotations__ = {one.name: one.annotation for one in parameters}
        return call

    return decorate


def _value(setting: Setting, given: Any) -> Any:
    can_be_turned_off = setting.is_optional and setting.default is not None
    return or_none(given) if can_be_turned_off and isinstance(given, str) else given


def _parameter(setting: Setting) -> inspect.Parameter:
    name, kind = option_name(setting.key), _TYPES.get(setting.kind, bool)
    if setting.choices and setting.kind != "array":
        kind = Literal[setting.choices]
    if kind is bool and setting.default is not False:
        name += f"/--no-{name[2:]}"
    shown = ",".join(map(str, setting.default)) if isinstance(setting.default, list) else setting.default
    default = "" if shown is None or shown is False or shown == "" else f"  [default: {shown}]"
    meaning = setting.meaning.replace("`", "")
    if setting.default is None:  # an option is null when it is left out
        meaning = meaning.replace("; null is ", "; by default it is ").replace("; null ", "; leaving it out ")
    option = typer.Option(name, help=meaning + default, show_default=False)
    return inspect.Parameter(
        setting.key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
    )


def or_none(name: str) -> str | None:
    return None if name.lower() in ("null", "none") else name


def print_results(results: "Results", folder: str, details: bool) -> None:
    from detox.reporting.terminal import render

    lines = [render(results, details)]
    if (Path(folder).expanduser() / results.checkpoint).is_dir():
        lines.append(
            f"The {'rejected ' if results.rejected else ''}checkpoint is in {Path(folder, results.checkpoint)}."
        )
    more = "" if details else " To print its tables, add --resume --details."
    lines.append(f"The report, with samples, is {Path(folder, 'report.html')}.{more}")
    if is_main():
        print(printable("\n".join(lines)))


def fail_if_rejected(results: "Results") -> None:
    if results.rejected:
        raise DetoxError(f"No model was exported. {' '.join(results.rejected)}")


def print_json(row: Any) -> None:
    """One line of JSON. It is escaped to ASCII, so that no text can drive the terminal."""
    if is_main():
        print(json.dumps(row), flush=True)
