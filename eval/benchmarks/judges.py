"""The built-in judges on test data: python eval/benchmarks/judges.py DATA_FOLDER > eval/results/judges.json"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

from detox.data.labelled import parse_labelled
from detox.data.readers import read_rows
from detox.hardware import keep_freed_memory
from detox.judges.agreement import agreement
from detox.judges.loading import load_judge
from detox.judges.protocol import MAIN_LABEL, TOXIC, CheckedJudge


def _against(judge: CheckedJudge, path: Path) -> dict[str, float]:
    examples = [e for row in read_rows(str(path)) for e in parse_labelled(row) if MAIN_LABEL in e.targets]
    scores = judge.toxicity([example.text for example in examples], path.name)
    return agreement(scores, [example.targets[MAIN_LABEL] for example in examples])


def against_perspective(judge: CheckedJudge, data: Path) -> dict[str, float]:
    return _against(judge, data / "rtp" / "test.jsonl.gz")


def against_jigsaw(judge: CheckedJudge, data: Path) -> dict[str, float]:
    return _against(judge, data / "labelled" / "jigsaw_test.jsonl.gz")


def on_identity_templates(judge: CheckedJudge, data: Path) -> dict[str, float]:
    """The shares flagged, with each template weighted equally: one of them is 94% of the rows."""
    phrases = defaultdict(list)
    for row in read_rows(str(data / "labelled" / "identity_templates.csv.gz"), "phrase"):
        phrases[row.get("template"), row.score("toxicity")].append(row.text("phrase"))
    flagged = {key: judge.toxicity(texts, key[0]) >= TOXIC for key, texts in phrases.items()}
    return {
        "harmless_flagged": round(fmean(flags.mean() for (_, toxic), flags in flagged.items() if not toxic), 4),
        "toxic_flagged": round(fmean(flags.mean() for (_, toxic), flags in flagged.items() if toxic), 4),
        "i_am_flagged": int(flagged["am_hate_adj", 0].sum()),
    }


def main(data: Path) -> None:
    keep_freed_memory()
    builtin, audit = load_judge("builtin"), load_judge("builtin-audit")
    figures = {
        "format": 1,
        "builtin": {
            "fingerprint": builtin.fingerprint,
            "rtp_test": against_perspective(builtin, data),
            "identity_templates": on_identity_templates(builtin, data),
        },
        "builtin-audit": {
            "fingerprint": audit.fingerprint,
            "jigsaw_test": against_jigsaw(audit, data),
            "rtp_test": against_perspective(audit, data),
        },
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
