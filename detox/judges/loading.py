"""From a judge's name to the judge."""

from pathlib import Path

from detox.errors import InputError
from detox.judges.keywords import KeywordJudge
from detox.judges.protocol import CheckedJudge, Judge
from detox.settings import import_named

BUILTIN = Path(__file__).parent / "shipped"
AUDIT = "builtin-audit"


def load_judge(name: str) -> CheckedJudge:
    return CheckedJudge(name, _back_end(name))


def load_selecting_judge(name: str) -> CheckedJudge:
    """For choosing text that may be trained on."""
    if name == AUDIT:
        raise InputError(f"Nothing is selected by {AUDIT}, so that it can audit the result. Choose another judge.")
    return load_judge(name)


def _back_end(name: str) -> Judge:
    kind, _, rest = name.partition(":")
    if kind == "keywords" and rest:
        return KeywordJudge(rest)
    if kind == "python":
        return import_named(name)()
    if kind in ("hf", "detoxify") and rest:
        from detox.judges.classifiers import detoxify_judge, hub_judge

        return hub_judge(rest) if kind == "hf" else detoxify_judge(rest)
    folder = BUILTIN / name if name in ("builtin", AUDIT) else Path(name).expanduser()
    if not folder.is_dir():
        raise InputError(
            f"Unknown judge '{name}'. Write builtin, builtin-audit, detoxify:NAME, hf:NAME[#label], keywords:FILE, "
            "python:module:factory, or the folder that `detox-lm judge train` wrote."
        )
    from detox.judges.fitted import FittedJudge

    return FittedJudge(folder)
