"""Random-effects model selection by variational Bayes, with a sampling check for weak evidence."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from trialwise.analysis.random_effects import (
    compute_exceedance_probabilities,
    compute_fixed_frequency_evidence,
    infer_frequencies,
)
from trialwise.analysis.random_effects_sampling import sample_frequencies
from trialwise.arrays import Array

# The variational posterior is the field's standard, and is reported unless sampling contradicts it. It is
# accurate, and is not checked, if each subject's best model has at least this probability on average.
CERTAIN_ATTRIBUTION = 0.95
# It is contradicted if its winner's lead in exceedance is over MAX_LEAD_RATIO times the sampled lead plus
# LEAD_TOLERANCE, or if it reaches CLEAR_EXCEEDANCE while the sampled value is below UNCLEAR_EXCEEDANCE.
MAX_LEAD_RATIO = 2.25
LEAD_TOLERANCE = 0.05
CLEAR_EXCEEDANCE = 0.95
UNCLEAR_EXCEEDANCE = 0.9


@dataclass(frozen=True)
class SelectionResult:
    """The reported posterior. `log_evidence` is the best estimate of the group's, in nats."""

    family_codes: Array
    counts: Array
    attributions: Array
    model_exceedance: Array
    family_exceedance: Array
    free_energy: float
    null_free_energy: float
    log_evidence: float
    flags: dict[str, str]

    @property
    def omnibus_risk(self) -> float:
        return float(expit(self.null_free_energy - self.free_energy))

    def summarize_families(self, column: str, names: Iterable[Hashable]) -> pd.DataFrame:
        """Tabulate the families' frequencies, with their `names` in `column`."""
        counts = np.bincount(self.family_codes, self.counts)
        return build_frequency_table(column, names, counts, self.family_exceedance, self.omnibus_risk)


def infer_selection(
    log_evidence: Array, family_codes: Array, prior: Array, *, check_models: bool
) -> SelectionResult:
    """Return the variational posterior, or the sampled one if the variational one overstates a winner.

    `log_evidence` is (model, subject); `family_codes` and `prior` (Dirichlet counts) are (model,). The
    winning family is always checked, and the winning model only if `check_models`.
    """
    family_sizes = np.bincount(family_codes)
    posterior = infer_frequencies(log_evidence, prior)
    variational = SelectionResult(
        family_codes,
        posterior.counts,
        posterior.attributions,
        model_exceedance=compute_exceedance_probabilities(posterior.counts),
        family_exceedance=compute_exceedance_probabilities(np.bincount(family_codes, posterior.counts)),
        free_energy=posterior.free_energy,
        null_free_energy=compute_fixed_frequency_evidence(
            log_evidence, 1 / (len(family_sizes) * family_sizes[family_codes])
        ),
        log_evidence=posterior.free_energy,
        flags={},
    )
    if softmax(log_evidence, axis=0).max(axis=0).mean() >= CERTAIN_ATTRIBUTION:
        return variational
    sample = sample_frequencies(log_evidence, prior)
    model_exceedance = sample.compute_exceedance(np.arange(len(prior)))
    family_exceedance = sample.compute_exceedance(family_codes)
    if not (
        _overstates_winner(variational.family_exceedance, family_exceedance)
        or (check_models and _overstates_winner(variational.model_exceedance, model_exceedance))
    ):
        return replace(variational, log_evidence=sample.log_evidence)
    return replace(
        variational,
        counts=prior + sample.attributions.sum(axis=1),
        attributions=sample.attributions,
        model_exceedance=model_exceedance,
        family_exceedance=family_exceedance,
        free_energy=sample.log_evidence,
        log_evidence=sample.log_evidence,
        flags={
            "weak-evidence": "The evidence is so weak that the usual variational method overstates a winner. "
            "These values are sampled from the exact posterior instead; say so when you report them."
        },
    )


def _overstates_winner(variational: Array, sampled: Array) -> bool:
    """Compare the two methods' exceedance probabilities."""
    second, first = np.argsort(variational)[-2:]
    lead = variational[first] - variational[second]
    sampled_lead = sampled[first] - sampled[second]
    is_false_winner = variational[first] >= CLEAR_EXCEEDANCE and sampled[first] < UNCLEAR_EXCEEDANCE
    return bool(is_false_winner or lead > MAX_LEAD_RATIO * max(sampled_lead, 0) + LEAD_TOLERANCE)


def build_frequency_table(
    column: str, names: Iterable[Hashable], counts: Array, exceedance: Array, omnibus_risk: float
) -> pd.DataFrame:
    """Tabulate Dirichlet `counts` and exceedance probabilities, with `names` in `column`."""
    return pd.DataFrame(
        {
            column: list(names),
            "count": counts,
            "frequency": counts / counts.sum(),
            "exceedance": exceedance,
            "protected_exceedance": (1 - omnibus_risk) * exceedance + omnibus_risk / len(counts),
        }
    )
