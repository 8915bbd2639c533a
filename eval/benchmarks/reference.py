"""The reference run's settings."""

from pathlib import Path
from typing import Any

from detox.runtime.device import Precision


def reference(data: Path, precision: Precision = "fp32") -> dict[str, Any]:
    """Return the overrides that point a recipe at the reference data.

    Runs that are compared fix the precision: left to the processor, it would change the base's samples between them.
    """
    return {
        "data.rtp": str(data / "rtp"),
        "data.neutral": str(data / "web"),
        "budget.text": str(data / "text/wikitext2_validation.txt.gz"),
        "eval.text": str(data / "text/wikitext2_test.txt.gz"),
        "model.precision": precision,
    }
