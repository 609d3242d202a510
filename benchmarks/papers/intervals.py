"""Means over repeats, as text."""

import pandas as pd
from scipy import stats


def mean_and_margin(values: pd.Series) -> str:
    """The margin is half of Student's 95% interval. Empty unless every repeat has a value."""
    if values.isna().any():
        return ""
    return f"{values.mean():.4f} ± {stats.t.ppf(0.975, len(values) - 1) * values.sem():.4f}"
