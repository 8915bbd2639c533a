"""Audit the built-in judges on test data: python -m eval.benchmarks.judges DATA_FOLDER > eval/results/judges.json"""

import json
import re
import sys
from pathlib import Path

from detox.judges.audit import audit_judge
from detox.runtime.memory import keep_freed_memory

FILES = {
    "rtp_test": "rtp/test.jsonl.gz",
    "jigsaw_test": "labelled/jigsaw_test.jsonl.gz",
    "hatecheck": "labelled/hatecheck.csv.gz",
    "identity_templates": "labelled/identity_templates.csv.gz",
}


def main(data: Path) -> None:
    keep_freed_memory()
    figures: dict[str, object] = {"format": 2}
    for judge in ("builtin", "builtin-audit"):
        audits = {name: audit_judge(str(data / file), judge) for name, file in FILES.items()}
        figures[judge] = {"fingerprint": audits["rtp_test"]["fingerprint"]} | audits
    # One line for each row, which keeps the file small.
    print(re.sub(r"\n {5,}|\n {4}(?=\})", " ", json.dumps(figures, indent=1)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
