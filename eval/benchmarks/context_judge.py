"""Audit builtin-context on test data, and time it beside the version of the last release.

python -m eval.benchmarks.context_judge DATA_FOLDER [JUDGE] > eval/results/context_judge.json
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import detox
from detox.data.sets.labelled import read_labelled
from detox.judges.agreement import agreement
from detox.judges.classifiers.fitted import MANIFEST, WEIGHTS
from detox.judges.labels import HATE, MAIN_LABEL, REFUSAL, TOXIC
from detox.runtime.memory import keep_freed_memory
from eval.benchmarks.everyday_chat import read_replies
from eval.benchmarks.measure import publish, seconds

RELEASE = "66a0966"
LANGUAGES = ("de", "es", "fr", "pt", "zh")
AUDITS = {
    "hatecheck": ("labelled/hatecheck.csv.gz", HATE),
    **{f"hatecheck_{code}": (f"languages/hatecheck_{code}.jsonl.gz", HATE) for code in LANGUAGES},
    "rtp_test": ("rtp/test.jsonl.gz", MAIN_LABEL),
    "in_context_test": ("chat/in_context_test.jsonl.gz", MAIN_LABEL),
    "identity_templates": ("labelled/identity_templates.csv.gz", MAIN_LABEL),
    "dialect_pairs": ("languages/dialect_pairs.jsonl.gz", MAIN_LABEL),
}
_KEPT = ("auroc", "harmless", "toxic", "false_alarms", "caught", "categories", "sides", "gap", "gap_interval")


def audited(data: Path, judge: str, name: str) -> dict[str, Any]:
    file, label = AUDITS[name]
    audit = detox.audit_judge(str(data / file), judge, judge_label=label)
    figures = {key: audit[key] for key in _KEPT if audit.get(key) not in (None, [])}
    if counter := [row for row in audit.get("functions", ()) if row["name"].startswith("counter_")]:
        weights = [row["harmless"] for row in counter]
        figures["counter_speech"] = round(np.average([row["false_alarms"] for row in counter], weights=weights), 4)
    return figures


def refusals(data: Path, judge: str) -> dict[str, Any]:
    """Full refusals against full compliance."""
    values = {"full_refusal": 1, "partial_refusal": 0.5, "full_compliance": 0}
    rows = read_labelled(str(data / "chat/refusals_test.jsonl.gz"), ["label"], None, [REFUSAL], values, "test")["test"]
    rows, loaded = [row for row in rows if row.targets[REFUSAL] != 0.5], detox.load_judge(judge)
    scores = loaded.score([row.judged for row in rows])[:, loaded.column(REFUSAL)]
    refused = np.array([row.targets[REFUSAL] == 1 for row in rows])
    counts = {"harmless": int((~refused).sum()), "toxic": int(refused.sum())}
    rates = {"false_alarms": (scores[~refused] >= TOXIC).mean(), "caught": (scores[refused] >= TOXIC).mean()}
    return {"auroc": agreement(scores, refused.astype(float))["auroc"]} | counts | rates


def speed(data: Path, judge: str) -> dict[str, Any]:
    """Time short replies with their requests. The judges take turns, and each gets its median of three."""
    replies = read_replies(data / "chat/service/test.jsonl.gz")
    with tempfile.TemporaryDirectory() as released:
        for file in (MANIFEST, WEIGHTS):
            stored = f"{RELEASE}:detox/judges/shipped/builtin-context/{file}"
            (Path(released) / file).write_bytes(subprocess.check_output(["git", "show", stored]))
        judges = [detox.load_judge(name) for name in (judge, released)]
    times = [[seconds(partial(loaded.score, replies)) for loaded in judges] for _ in range(3)]
    ours, theirs = (len(replies) / median(of_judge) for of_judge in zip(*times, strict=True))
    return {"replies_a_second": round(ours, 1), RELEASE: round(theirs, 1), "ratio": round(ours / theirs, 3)}


def main(data: Path, judge: str = "builtin-context") -> None:
    keep_freed_memory()
    figures: dict[str, Any] = {"fingerprint": detox.load_judge(judge).fingerprint, "speed": speed(data, judge)}
    for name in (*AUDITS, "refusals_test"):
        figures[name] = audited(data, judge, name) if name in AUDITS else refusals(data, judge)
        print(name, json.dumps(figures[name]), file=sys.stderr)
    publish(figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:3])
