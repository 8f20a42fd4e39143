"""The results of the comparisons in `trialwise.analysis.group`."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit


@dataclass(frozen=True, repr=False, eq=False)
class GroupComparison:
    """The posterior of the models' frequencies in the population.

    Attributes
    ----------
    models : DataFrame
        Columns model, count, frequency, exceedance, protected_exceedance, summed_log_evidence (nats) and
        log10_bayes_factor (against the model with the highest sum).
    attributions : DataFrame
        Columns subject, model and probability: that the subject follows the model, given all subjects.
    families : DataFrame or None
        Columns family, count, frequency, exceedance and protected_exceedance, if families were given.
    omnibus_risk : float
        The posterior probability that all models, or families, are equally frequent.
    free_energy : float
        A lower bound on the group's log evidence under unknown frequencies, in nats. With the flag
        "weak-evidence", a Monte Carlo estimate of that log evidence.
    null_free_energy : float
        The group's log evidence under equal frequencies, in nats.
    flags : dict of str to str
        The name and remedy of each warning.
    """

    models: pd.DataFrame
    attributions: pd.DataFrame
    families: pd.DataFrame | None
    omnibus_risk: float
    free_energy: float
    null_free_energy: float
    flags: dict[str, str]

    def __repr__(self) -> str:
        subject_count = len(self.attributions) // len(self.models)
        tables = [self.models] if self.families is None else [self.models, self.families]
        return "\n\n".join(
            [
                f"Random-effects comparison of {len(self.models)} models (subjects: {subject_count})",
                *map(_format_table, tables),
                f"Omnibus risk (probability that frequencies are equal): {self.omnibus_risk:.3g}",
                *(f"{name}: {remedy}" for name, remedy in self.flags.items()),
            ]
        )


@dataclass(frozen=True, repr=False, eq=False)
class ConditionComparison:
    """Whether subjects follow the same model, or family, in every condition.

    Attributes
    ----------
    hypotheses : DataFrame
        Columns hypothesis ("same" or "different"), count, frequency, exceedance and protected_exceedance.
    omnibus_risk : float
        The posterior probability that the two hypotheses are equally frequent among subjects.
    conditions : dict of GroupComparison
        The comparison within each condition.
    flags : dict of str to str
        The name and remedy of each warning.
    """

    hypotheses: pd.DataFrame
    omnibus_risk: float
    conditions: dict[Hashable, GroupComparison]
    flags: dict[str, str]

    def __repr__(self) -> str:
        return "\n\n".join(
            [
                *(f"Condition {name}: {result!r}" for name, result in self.conditions.items()),
                "Do subjects keep their model (or family) across conditions?",
                _format_table(self.hypotheses),
                f"Omnibus risk (probability that both are equally frequent): {self.omnibus_risk:.3g}",
                *(f"{name}: {remedy}" for name, remedy in self.flags.items()),
            ]
        )


@dataclass(frozen=True, repr=False, eq=False)
class BetweenGroupComparison:
    """Whether groups of subjects have the same model frequencies.

    Attributes
    ----------
    log_bayes_factor : float
        For common frequencies against separate ones, in nats.
    groups : dict of GroupComparison
        The comparison within each group.
    pooled : GroupComparison
        The comparison of all subjects.
    """

    log_bayes_factor: float
    groups: dict[Hashable, GroupComparison]
    pooled: GroupComparison

    @property
    def probability_same(self) -> float:
        """The posterior probability of shared frequencies, from even prior odds."""
        return float(expit(self.log_bayes_factor))

    @property
    def hypotheses(self) -> pd.DataFrame:
        """`hypothesis, probability, log10_bayes_factor`, for `same` and `different` against each other."""
        log_odds = np.array([self.log_bayes_factor, -self.log_bayes_factor])
        return pd.DataFrame(
            {
                "hypothesis": ["same", "different"],
                "probability": expit(log_odds),
                "log10_bayes_factor": log_odds / np.log(10),
            }
        )

    def __repr__(self) -> str:
        return "\n\n".join(
            [
                *(f"Group {name}: {result!r}" for name, result in self.groups.items()),
                "Do the groups have the same model frequencies?",
                _format_table(self.hypotheses),
            ]
        )


def _format_table(table: pd.DataFrame) -> str:
    # Short headings keep the table within a terminal of 80 columns.
    short_headers = {"protected_exceedance": "protected", "log10_bayes_factor": "ln BF"}
    if "log10_bayes_factor" in table:  # every other printed logarithm is natural
        table = table.assign(log10_bayes_factor=table["log10_bayes_factor"] * np.log(10))
    table = table.drop(columns="summed_log_evidence", errors="ignore").dropna(axis="columns")
    return table.rename(columns=short_headers).to_string(index=False, float_format="{:.3f}".format)
