"""Wilcoxon's signed-rank test."""

import numpy as np
from scipy import stats


def wilcoxon_p(first: list[float], second: list[float]) -> float | None:
    """None where fewer than two pairs are known."""
    differences = np.subtract(first, second, dtype=float)
    differences = differences[np.isfinite(differences)]
    return None if len(differences) < 2 else float(stats.wilcoxon(differences).pvalue) if differences.any() else 1.0
