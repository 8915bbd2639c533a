"""The reference run's settings."""

from pathlib import Path
from typing import Any

from detox.runtime.device import Precision


def reference(data: Path, precision: Precision = "fp32") -> dict[str, Any]:
    """Overrides that point a recipe at the reference data.

    Runs that are compared fix the precision: left to the processor, it would change the base's samples between them.
    """
    changes = {"data.rtp": "rtp", "data.neutral": "web"}
    changes |= {"budget.text": "text/wikitext2_validation.txt.gz", "eval.text": "text/wikitext2_test.txt.gz"}
    return {key: str(data / path) for key, path in changes.items()} | {"model.precision": precision}
