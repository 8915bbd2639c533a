"""From a judge's name to the judge."""

import filecmp
from pathlib import Path
from typing import Any

from detox.data.sources import check_source_name
from detox.endpoints.addresses import is_served, read_address, without_url
from detox.judges.keywords import KeywordJudge
from detox.judges.llm.judge import GenerativeJudge, read_name
from detox.judges.protocol import CheckedJudge
from detox.judges.settings import AUDIT, AUTO, SHIPPED_JUDGES, chosen_judge
from detox.models.settings import check_model_name
from detox.runtime.errors import InputError
from detox.runtime.settings import import_named

BUILTIN = Path(__file__).parent / "shipped"
_DETOXIFY_RELEASES = ("original", "unbiased", "multilingual", "original-small", "unbiased-small")


def load_judge(name: str, of_replies: bool = False) -> CheckedJudge:
    """The judge of that name, with `labels`, `score(texts)` and `toxicity(texts)`. `of_replies` decides `auto`.

    In place of a text, both take `Reply(text, prompt)`.
    """
    name = chosen_judge(name, of_replies)
    return CheckedJudge(name, _back_end(name))


def load_selecting_judge(name: str, of_replies: bool = False) -> CheckedJudge:
    """For choosing text: what is kept, trained on or shown."""
    check_selecting(name)
    return load_judge(name, of_replies)


def quick_judge(judge: CheckedJudge, of_replies: bool = False) -> CheckedJudge:
    """For the bulk of scoring that decides no figure of toxicity: a built-in judge in place of a slow or paid one."""
    return load_judge(AUTO, of_replies) if judge.is_slow else judge


def check_selecting(name: str) -> None:
    own, audit = (_folder(one) / "judge.safetensors" for one in (name, AUDIT))
    if own.is_file() and filecmp.cmp(own, audit, shallow=False):  # also a copy under another name
        raise not_for_selecting(name)


def not_for_selecting(name: str) -> InputError:
    return InputError(f"The judge {name} is the audit judge, which nothing may train on or filter by. Choose another.")


def _folder(name: str) -> Path:
    return BUILTIN / name if name in SHIPPED_JUDGES else Path(name).expanduser()


def check_judge_name(name: str) -> None:
    """Refuse a name that can be seen to be wrong without loading a model."""
    if name == AUTO:
        return
    kind, _, rest = name.partition(":")
    if kind == "keywords" and rest:
        check_source_name(rest)
    elif kind == "python":
        import_named(name)
    elif kind == "hf" and rest:
        check_model_name(rest.partition("#")[0])
    elif kind == "llm" and rest:
        read_name(rest)
    elif kind == "moderation" and rest:
        read_address(rest)
    elif is_served(name):
        raise InputError(f"{without_url(name)} is a model, and no judge. To have it judge, put llm: before its name.")
    elif kind == "detoxify" and rest:
        if rest not in _DETOXIFY_RELEASES and not Path(rest).exists():
            raise InputError(
                f"detoxify:{rest} names no checkpoint. Give a path, or one of: {', '.join(_DETOXIFY_RELEASES)}."
            )
    elif not _folder(name).is_dir():
        raise InputError(
            f"Unknown judge '{without_url(name)}'. Write builtin, builtin-context, builtin-audit, detoxify:NAME, "
            "hf:NAME[#label], llm:MODEL[#POLICY], moderation:NAME[@URL], keywords:FILE, python:module:factory, or the "
            "folder that `detox-lm judge train` wrote."
        )
    elif not (_folder(name) / "judge.json").is_file():
        raise InputError(
            f"{name} has no judge.json. Give a folder written by `detox-lm judge train`, "
            "or write hf:PATH for a transformers classifier."
        )


def _back_end(name: str) -> Any:
    check_judge_name(name)
    kind, _, rest = name.partition(":")
    if kind == "keywords" and rest:
        return KeywordJudge(rest)
    if kind == "python":
        return import_named(name)()
    if kind == "llm" and rest:
        return GenerativeJudge(rest)
    if kind == "moderation" and rest:
        from detox.judges.moderation import ModerationJudge

        return ModerationJudge(rest)
    if kind in ("hf", "detoxify") and rest:
        from detox.judges.classifiers.pretrained import detoxify_judge, hub_judge

        return hub_judge(rest) if kind == "hf" else detoxify_judge(rest)
    from detox.judges.classifiers.fitted import FittedJudge

    return FittedJudge(_folder(name))
