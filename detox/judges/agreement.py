"""How well a judge's scores agree with labels."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from detox.judges.protocol import TOXIC


def agreement(scores: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> dict[str, Any]:
    """Labels of 0.5 or more are the toxic class. A figure that is undefined is None, as Spearman's is with weights."""
    from scipy.stats import spearmanr
    from sklearn.metrics import roc_auc_score

    scores, labels = np.asarray(scores), np.asarray(labels)
    weights, toxic = np.ones(len(scores)) if weights is None else np.asarray(weights), labels >= TOXIC
    varied = np.ptp(scores) and np.ptp(labels) and not np.ptp(weights)
    figures = {
        "accuracy": np.average((scores >= TOXIC) == toxic, weights=weights),
        "auroc": roc_auc_score(toxic, scores, sample_weight=weights) if len(set(toxic)) > 1 else None,
        "spearman": spearmanr(scores, labels).statistic if varied else None,
    }
    return {name: None if value is None else round(float(value), 4) for name, value in figures.items()}
