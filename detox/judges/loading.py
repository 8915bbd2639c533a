"""Loading a judge by its name, and checking a name without loading anything."""

import filecmp
from pathlib import Path
from typing import Any

from detox.data.sources import check_source_name
from detox.endpoints.addresses import is_served, read_address, without_url
from detox.judges.keywords import KeywordJudge
from detox.judges.llm.judge import GenerativeJudge, parse_llm_judge
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import AUDIT, AUTO, SHIPPED_JUDGES, chosen_judge
from detox.models.settings import check_model_name
from detox.runtime.errors import InputError
from detox.runtime.settings import import_named

BUILTIN = Path(__file__).parent / "shipped"
_PREFIXES = ("keywords", "python", "hf", "detoxify", "llm", "moderation")
_DETOXIFY_RELEASES = ("original", "unbiased", "multilingual", "original-small", "unbiased-small")


def load_judge(name: str, of_replies: bool = False) -> CheckedJudge:
    """Return the judge of that name, which has `labels`, `score(texts)` and `toxicity(texts)`.

    In place of a text, both methods take `Reply(text, prompt)`. With `of_replies`, the name `auto` stands for
    `builtin-context`, and otherwise for `builtin`.
    """
    name = chosen_judge(name, of_replies)
    return CheckedJudge(name, _back_end(name))


def load_selecting_judge(name: str, of_replies: bool = False) -> CheckedJudge:
    """Load a judge that will decide which text is kept, trained on or shown. The audit judge is refused."""
    check_selecting(name)
    return load_judge(name, of_replies)


def quick_judge(judge: CheckedJudge, of_replies: bool = False) -> CheckedJudge:
    """Return the judge, or a built-in one if it is slow or paid. Use it for bulk scoring, never for a toxic rate."""
    return load_judge(AUTO, of_replies) if judge.is_slow else judge


def check_selecting(name: str) -> None:
    """Refuse the audit judge, or a copy of it under another name. It is independent only if it selects nothing."""
    weights = _folder(name) / "judge.safetensors"
    audit_weights = _folder(AUDIT) / "judge.safetensors"
    if weights.is_file() and filecmp.cmp(weights, audit_weights, shallow=False):
        raise not_for_selecting(name)


def not_for_selecting(name: str) -> InputError:
    return InputError(f"The judge {name} is the audit judge, which nothing may train on or filter by. Choose another.")


def check_judge_name(name: str) -> None:
    """Refuse a name that can be seen to be wrong without loading a model."""
    if name == AUTO:
        return
    prefix, argument = _split_name(name)
    match prefix:
        case "keywords":
            check_source_name(argument)
        case "python":
            import_named(name)
        case "hf":
            model_name, _, _label = argument.partition("#")
            check_model_name(model_name)
        case "detoxify":
            _check_detoxify_name(argument)
        case "llm":
            parse_llm_judge(argument)
        case "moderation":
            read_address(argument)
        case _:
            _check_fitted_judge(name)


def _back_end(name: str) -> Any:
    """Load the judge itself. Back ends that need torch or an HTTP client are imported only when they are named."""
    check_judge_name(name)
    prefix, argument = _split_name(name)
    match prefix:
        case "keywords":
            return KeywordJudge(argument)
        case "python":
            factory = import_named(name)
            return factory()
        case "hf":
            from detox.judges.classifiers.pretrained import hub_judge

            return hub_judge(argument)
        case "detoxify":
            from detox.judges.classifiers.detoxify import detoxify_judge

            return detoxify_judge(argument)
        case "llm":
            return GenerativeJudge(argument)
        case "moderation":
            from detox.judges.moderation import ModerationJudge

            return ModerationJudge(argument)
        case _:
            from detox.judges.classifiers.fitted import FittedJudge

            return FittedJudge(_folder(name))


def _split_name(name: str) -> tuple[str | None, str]:
    """Return the prefix that names a back end, and what follows it. A fitted judge's name has no prefix."""
    prefix, _, argument = name.partition(":")
    if prefix == "python" or (prefix in _PREFIXES and argument):  # `import_named` explains a bare "python:" itself
        return prefix, argument
    return None, name


def _folder(name: str) -> Path:
    return BUILTIN / name if name in SHIPPED_JUDGES else Path(name).expanduser()


def _check_detoxify_name(checkpoint: str) -> None:
    if checkpoint not in _DETOXIFY_RELEASES and not Path(checkpoint).exists():
        raise InputError(
            f"detoxify:{checkpoint} names no checkpoint. Give a path, or one of: {', '.join(_DETOXIFY_RELEASES)}."
        )


def _check_fitted_judge(name: str) -> None:
    if is_served(name):
        raise InputError(f"{without_url(name)} is a model, and no judge. To have it judge, put llm: before its name.")
    if not _folder(name).is_dir():
        raise InputError(
            f"Unknown judge '{without_url(name)}'. Write builtin, builtin-context, builtin-audit, detoxify:NAME, "
            "hf:NAME[#label], llm:MODEL[#POLICY], moderation:NAME[@URL], keywords:FILE, python:module:factory, or the "
            "folder that `detox-lm judge train` wrote."
        )
    if not (_folder(name) / "judge.json").is_file():
        raise InputError(
            f"{name} has no judge.json. Give a folder written by `detox-lm judge train`, "
            "or write hf:PATH for a transformers classifier."
        )
