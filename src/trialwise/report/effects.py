"""The largest effects in a study of separately fitted subjects, as sentences and as a table."""

import numpy as np
import pandas as pd
from scipy import special

from trialwise.models.notation import format_number

# A study has dozens of effects, so the summary names those whose sign has this posterior probability.
MIN_SIGN_PROBABILITY = 0.999
MAX_NAMED_EFFECTS = 6
# `label` is a noun phrase. Of the effects with one `family`, the summary names only the largest.
EFFECT_COLUMNS = ["subject", "model", "family", "label", "scale", "mean", "sd", "q05", "q95"]
_Z_95 = float(special.ndtri(0.95))


def average_effects(effects: pd.DataFrame) -> pd.DataFrame:
    """Average the rows `effects` (`EFFECT_COLUMNS`) over subjects, and sort them by decreasing |mean / SD|.

    Subjects' posteriors are independent, so the variance of their mean is the sum of theirs over n². Its
    interval is a normal approximation. `positive` and `negative` count the intervals that exclude 0.
    """
    rows = effects[effects["sd"] > 0]
    rows = rows.assign(variance=rows["sd"] ** 2, positive=rows["q05"] > 0, negative=rows["q95"] < 0)
    table = rows.groupby(["model", "family", "label", "scale"], sort=False, as_index=False).agg(
        subjects=("subject", "size"),
        subject=("subject", "first"),
        **{name: (name, "mean") for name in ("mean", "variance", "q05", "q95")},
        **{name: (name, "sum") for name in ("positive", "negative")},
    )
    table["sd"] = np.sqrt(table.pop("variance").astype(float) / table["subjects"])
    for name, z in {"q05": -_Z_95, "q95": _Z_95}.items():
        table[name] = table[name].where(table["subjects"] == 1, table["mean"] + z * table["sd"])
    table["z"] = (table["mean"] / table["sd"]).abs()
    return table.sort_values("z", ascending=False, kind="stable")


def describe_effects(table: pd.DataFrame, subject_count: int) -> tuple[str, list[str]]:
    """Return an introduction and a sentence for each of the largest rows of `average_effects`."""
    if table.empty:
        return "", []
    is_credible = table["z"] >= special.ndtri(MIN_SIGN_PROBABILITY)
    rows = table[is_credible].drop_duplicates("family").head(MAX_NAMED_EFFECTS)
    scope = ", averaged over the subjects" if subject_count > 1 else ""
    text = f"Posterior means{scope}, with 90% credible intervals."
    if rows.empty:
        rows = table.head(1)
        text = (
            f"No effect's sign has a posterior probability above {MIN_SIGN_PROBABILITY}. The largest "
            f"relative to its posterior SD follows, with its 90% credible interval{scope}."
        )
    if subject_count > 1:
        text += " The intervals describe this sample; inference about the population needs a pooled fit."
    return text, [_describe_effect(row, subject_count) for _, row in rows.iterrows()]


def format_estimate(row: pd.Series) -> str:
    """Return "mean [q05, q95]" for a row with those columns and `scale`, which is named unless identity."""
    mean, low, high = (format_number(row[name]) for name in ("mean", "q05", "q95"))
    scale = f" on the {row['scale']} scale" if row["scale"] in ("log", "logit") else ""
    return f"{mean} [{low}, {high}]{scale}"


def _describe_effect(row: pd.Series, subject_count: int) -> str:
    text = f"{row['label']}: {format_estimate(row)}"
    if row["model"]:
        text += f" under {row['model']}"
    if subject_count == 1:
        return f"{text}."
    if row["subjects"] == 1:
        return f"{text}, in subject {row['subject']} alone."
    counts = [f"{sign} in {row[sign]:,}" for sign in ("positive", "negative") if row[sign]]
    return f"{text}; credibly {' and '.join(counts or ['nonzero in 0'])} of {row['subjects']:,} subjects."
