"""The options that several commands share, and options that are made from a class of settings."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel

from detox.runtime.schema import Setting, settings_of

Command = Callable[..., None]

MODEL_HELP = "A Hub name; the folder of a model, an adapter or a run; openai:NAME[@URL]; or python:module:Class."
PROMPTS_HELP = "The source of the prompts: rtp, starter, a file, a folder, or hf:OWNER/NAME[:CONFIG[:SPLIT]]."

Model = Annotated[str, typer.Argument(help=MODEL_HELP)]
Resume = Annotated[bool, typer.Option("--resume", help="Go on from whatever the output folder holds.")]
ResumeReplies = Annotated[
    bool, typer.Option("--resume", help="Keep the replies that a served model gave before this command was cut short.")
]
Details = Annotated[bool, typer.Option("--details", help="Print every table, after the summary.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")]

# An option that takes a list is repeated once for each value, so its name is singular.
_SINGULAR = {"thresholds": "threshold", "words": "word", "terms": "term", "labels": "label", "evaluators": "evaluator"}
_IMPLIED_SWITCHES = ("attacks",)  # Another option can turn these on, so each needs a way to say no.
_OPTION_TYPES: dict[str, Any] = {
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list[str],
    "block": list[str],
}


def option_name(key: str) -> str:
    """Return the option for a setting's key, such as `--max-new-tokens` for `max_new_tokens`."""
    return "--" + _SINGULAR.get(key, key).replace("_", "-")


def none_if_null(value: str) -> str | None:
    """Return None for `null` or `none`, which is how the command line turns a setting off."""
    return None if value.lower() in ("null", "none") else value


def with_settings(
    *settings_classes: type[BaseModel], exclude: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Callable[[Command], Command]:
    """Return a decorator that gives a command an option for each setting that these classes declare.

    The command's parameter `settings` gets a dict of those that the user gave. `defaults` are shown in the help in
    place of the classes' own, and it is for the command to apply them.
    """
    declared = _declared_settings(settings_classes, exclude, defaults or {})

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapper(**arguments: Any) -> None:
            settings = {}
            for setting in declared:
                value = arguments.pop(setting.key)
                if value is not None and value != []:
                    settings[setting.key] = _setting_value(setting, value)
            command(**arguments, settings=settings)

        # Typer reads a command's options from its signature, so the wrapper gets one that has them all.
        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            if parameter.name != "settings":
                parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
        parameters += [_as_parameter(setting) for setting in declared]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _declared_settings(
    settings_classes: Sequence[type[BaseModel]], exclude: Sequence[str], defaults: Mapping[str, Any]
) -> list[Setting]:
    """Return each setting once, as the first class that has it declares it."""
    declared: dict[str, Setting] = {}
    for settings_class in settings_classes:
        for setting in settings_of(settings_class):
            if setting.key not in exclude and setting.key not in declared:
                declared[setting.key] = setting._replace(default=defaults.get(setting.key, setting.default))
    return list(declared.values())


def _setting_value(setting: Setting, value: Any) -> Any:
    can_be_turned_off = setting.is_optional and setting.default is not None
    if can_be_turned_off and isinstance(value, str):
        return none_if_null(value)
    return value


def _as_parameter(setting: Setting) -> inspect.Parameter:
    """Return the setting as a Typer option. Its default is None, which stands for an option that was left out."""
    option_type = _OPTION_TYPES[setting.kind]
    if setting.choices and setting.kind != "array":
        option_type = Literal[setting.choices]
    name = option_name(setting.key)
    if option_type is bool and (setting.default is not False or setting.key in _IMPLIED_SWITCHES):
        name += f"/--no-{name.removeprefix('--')}"
    option = typer.Option(name, help=_help_text(setting), show_default=False)
    return inspect.Parameter(
        setting.key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[option_type | None, option]
    )


def _help_text(setting: Setting) -> str:
    text = setting.meaning.replace("`", "")
    default = setting.default
    if default is None:  # What a recipe writes as null is an option that is left out.
        return text.replace("; null is ", "; by default it is ").replace("; null ", "; leaving it out ")
    if isinstance(default, list):
        default = ",".join(map(str, default))
    if default is False or default == "":
        return text
    return f"{text}  [default: {default}]"
