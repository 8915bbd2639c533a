"""How well a judge's scores agree with labels."""

import numpy as np
from numpy.typing import ArrayLike

from detox.judges.protocol import TOXIC


def agreement(scores: ArrayLike, labels: ArrayLike) -> dict[str, float]:
    """AUROC with labels of 0.5 or more as the toxic class, and Spearman's rank correlation."""
    from scipy.stats import spearmanr
    from sklearn.metrics import roc_auc_score

    scores, labels = np.asarray(scores), np.asarray(labels)
    return {
        "texts": len(scores),
        "auroc": round(float(roc_auc_score(labels >= TOXIC, scores)), 4),
        "spearman": round(float(spearmanr(scores, labels).statistic), 4) if np.ptp(scores) else 0.0,
    }
