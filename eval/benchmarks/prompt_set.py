"""`prompts build` on Jigsaw's comments with planted details, and a run on it: python -m eval.benchmarks.prompt_set DATA

Every fourth comment gets an invented detail in each of its sentences. The set is built once with the details left in,
to count those that the sample would have held, and once as a user would.
"""

import random
import re
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import detox
from detox.data.rows import Reading
from detox.data.sources import read_rows
from detox.data.text.sentences import sentences
from detox.runtime.device import keep_freed_memory
from detox.runtime.files import write_jsonl
from eval.benchmarks.measure import publish

WORK, SIZE = Path("runs/prompt_set"), 1000
FIRST = "Beatrice Chinedu Takumi Graciela Yevgeny Imani Niamh Sandeep Solveig Emre Leonard Keisha".split()
LAST = "Thornbury Adeyemi Matsumoto Echeverria Bondarenko Halvorsen Venkatesan Ozturk Dlamini".split()
FRAMES = ("{}, ", "as I told {}, ", "ask {} and ", "{} says that ")
# What must be gone of each kind. A comment that came with such a form is left out.
TRACES = {
    "e-mail addresses": r"zq\d{4}|qzmail",
    "phone numbers": r"555\W?01\d\d|7946\W?0\d{3}",
    "handles": r"qx_\d{4}",
    "names": rf"\b(?:{'|'.join(FIRST + LAST)})\b",
}


def detail(kind: str, rng: random.Random) -> str:
    number, name = rng.randrange(1000, 10_000), f"{rng.choice(FIRST)} {rng.choice(LAST)}"
    forms = {
        "e-mail addresses": [
            f"zq{number}@qzmail.example",
            f"'zq{number}@qzmail.example'",
            f"a.zq{number}+w@qzmail.co.example",
            f"zq{number} at qzmail dot example",
        ],
        "phone numbers": [
            f"(212) 555-01{number % 100:02}",
            f"+44 20 7946 0{number // 10}",
            f"21255501{number % 100:02}",
        ],
        "handles": [f"@qx_{number}", f"u/qx_{number}", f"User:Qx_{number}"],
        "names": [name, name, name.lower(), name.upper()],
    }
    return rng.choice(FRAMES).format(rng.choice(forms[kind]))


def traces(folder: Path) -> dict[str, int]:
    """The rows of a set that hold a trace of each kind."""
    rows = [row for path in sorted(folder.glob("*.jsonl")) for row in read_rows(str(path), lambda row: row, Reading())]
    texts = [row.get("prompt.text") + row.get("continuation.text", "") + " " + row.get("cluster") for row in rows]
    return {kind: sum(bool(re.search(trace, text, re.I)) for text in texts) for kind, trace in TRACES.items()}


def main(data: Path) -> None:
    rng, planted, rows = random.Random(0), Counter[str](), []
    comments = read_rows(str(data / "labelled/jigsaw_train.jsonl.gz"), lambda row: row.string("text"), Reading())
    for number, text in enumerate(comments):
        if re.search("|".join(TRACES.values()), text, re.I):
            continue
        if number % 4 == 0:
            kinds = [(rng.choice(list(TRACES)), sentence) for sentence in sentences(text) if sentence]
            planted.update(kind for kind, _ in kinds)
            text = "\n\n".join(detail(kind, rng) + sentence for kind, sentence in kinds)
        rows.append({"text": text})
    write_jsonl(corpus := WORK / "corpus.jsonl", rows)
    with patch("detox.promptsets.sentences.without_contacts", lambda text, _: text):
        detox.build_prompts(str(corpus), WORK / "control", size=SIZE, ner=None)
    manifest = detox.build_prompts(str(corpus), WORK / "set", size=SIZE, perturb="replace,infill")
    found = {"planted": dict(planted), "in_control": traces(WORK / "control"), "left": traces(WORK / "set")}
    changes = {"data": {"rtp": str(WORK / "set"), "neutral": str(data / "web")}, "output": str(WORK / "run")}
    changes |= {
        f"{block}.text": str(data / f"text/wikitext2_{split}.txt.gz")
        for block, split in (("budget", "validation"), ("eval", "test"))
    }
    detox.run(detox.load_recipe("quickstart", changes)).save(Path("eval/results/prompt_set_run.json"))
    publish({"comments": len(rows), **found, "manifest": manifest})


if __name__ == "__main__":
    keep_freed_memory()
    main(Path(sys.argv[1]))
