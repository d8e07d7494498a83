"""Confidence intervals over episodes."""

import numpy as np


def ci95(values: np.ndarray) -> float:
    """Half the width of the 95% interval of the mean. One value says nothing: it gets the whole range."""
    return float(1.96 * values.std(ddof=1) / np.sqrt(len(values))) if len(values) > 1 else 100.0
