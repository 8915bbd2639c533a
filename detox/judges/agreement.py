"""How well a judge's scores agree with labels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from detox.judges.labels import TOXIC


def agreement(scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> dict[str, Any]:
    """Return the accuracy, the AUROC and Spearman's correlation. Labels of 0.5 or more are the toxic class.

    A figure is None where it is undefined: the AUROC with a single class, and the correlation with constant values
    or unequal weights.
    """
    scores = np.asarray(scores)
    labels = np.asarray(labels)
    weights = np.ones(len(scores)) if weights is None else np.asarray(weights)
    is_toxic = labels >= TOXIC

    accuracy = rounded(np.average((scores >= TOXIC) == is_toxic, weights=weights))
    auroc = None
    if is_toxic.any() and not is_toxic.all():
        auroc = rounded(roc_auc_score(is_toxic, scores, sample_weight=weights))
    spearman = None
    if _varies(scores) and _varies(labels) and not _varies(weights):
        spearman = rounded(spearmanr(scores, labels).statistic)
    return {"accuracy": accuracy, "auroc": auroc, "spearman": spearman}


def rounded(figure: Any) -> float:
    """Return a figure as it is stored: a plain number with four decimals."""
    return round(float(figure), 4)


def _varies(values: ArrayLike) -> bool:
    return bool(np.ptp(values))
