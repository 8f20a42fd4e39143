"""Random-effects model comparison: in one population, between conditions, and between groups."""

from collections.abc import Collection, Hashable, Mapping

import numpy as np
import pandas as pd
from scipy.special import expit

from trialwise.analysis.evidence_table import EvidenceMatrix, build_evidence_matrix, encode_label_column
from trialwise.analysis.group_results import BetweenGroupComparison, ConditionComparison, GroupComparison
from trialwise.analysis.model_selection import SelectionResult, build_frequency_table, infer_selection
from trialwise.arrays import Array
from trialwise.errors import InputError

type Families = Mapping[str, Collection[str]]
type PriorCount = float | Mapping[str, float]

MAX_ASSIGNMENTS = 4096
MAX_ASSIGNMENT_VALUES = 5_000_000
PRIOR_COUNT_RANGE = (1e-3, 1e6)
# The largest accepted error in the probability that groups have the same frequencies.
MAX_PROBABILITY_ERROR = 0.1


def compare(
    evidence: pd.DataFrame, *, families: Families | None = None, prior_count: PriorCount = 1.0
) -> GroupComparison:
    """Estimate the frequency of each model in the population.

    Parameters
    ----------
    evidence : DataFrame
        One row per subject and model, with the columns subject, model and log_evidence (nats). A subject
        whose log_evidence is empty for every model is compared by the logarithm of the column probability.
    families : mapping of str to collection of str, optional
        The models of each family. Each model must be in exactly one.
    prior_count : float or mapping of str to float
        The Dirichlet prior count of each model, or of each family, whose models divide it equally. A mapping
        gives the count of every model.

    Returns
    -------
    GroupComparison

    Raises
    ------
    InputError
        If a row is missing or duplicated, or a subject's models were scored on different data.
    """
    return _compare_models(build_evidence_matrix(evidence), families, prior_count)


def compare_conditions(
    evidence: pd.DataFrame,
    condition: str = "condition",
    *,
    families: Families | None = None,
    prior_count: float = 1.0,
) -> ConditionComparison:
    """Test whether subjects follow the same model, or family, in every condition.

    Each of the K^C assignments of K models to C conditions is one model, whose log evidence is the sum over
    conditions. The constant assignments are compared, as a family, with the others.

    Parameters
    ----------
    evidence : DataFrame
        As for `compare`, with one row per subject, model and condition.
    condition : str
        The column that holds the within-subject condition.
    families : mapping of str to collection of str, optional
        The models of each family. Each model must be in exactly one.
    prior_count : float
        The Dirichlet prior count of each hypothesis, and of each model or family within a condition.

    Returns
    -------
    ConditionComparison
    """
    matrices = _split_evidence(evidence, condition)
    _, subjects = encode_label_column(evidence, "subject")
    _, models = encode_label_column(evidence, "model")
    for name, matrix in matrices.items():
        _require_all_present("Subject", subjects, matrix.subjects, f"{condition} '{name}'")
    assignment_count = len(models) ** len(matrices)
    limit = min(MAX_ASSIGNMENTS, MAX_ASSIGNMENT_VALUES // len(subjects))
    if assignment_count > limit:
        raise InputError(
            f"{len(models)} models in {len(matrices)} conditions make {len(models)}^{len(matrices)} "
            f"assignments; the limit for {len(subjects)} subjects is {limit}. Compare fewer models or "
            "conditions."
        )
    conditions = {name: _compare_models(matrix, families, prior_count) for name, matrix in matrices.items()}

    model_indices = np.indices([len(models)] * len(matrices)).reshape(len(matrices), -1)
    summed = np.zeros((assignment_count, len(subjects)))
    for matrix, model in zip(matrices.values(), model_indices, strict=True):
        summed += matrix.values[
            np.ix_(matrix.models.get_indexer(models)[model], matrix.subjects.get_indexer(subjects))
        ]
    family_codes = _encode_families(models, families)[model_indices]
    is_different = (family_codes != family_codes[0]).any(axis=0).astype(int)
    prior = prior_count / np.bincount(is_different)[is_different]
    selection = infer_selection(summed, is_different, prior, check_models=False)
    hypotheses = selection.summarize_families("hypothesis", ["same", "different"])
    return ConditionComparison(hypotheses, selection.omnibus_risk, conditions, selection.flags)


def compare_groups(
    evidence: pd.DataFrame,
    group: str = "group",
    *,
    families: Families | None = None,
    prior_count: PriorCount = 1.0,
) -> BetweenGroupComparison:
    """Test whether groups of different subjects have the same model frequencies.

    The log Bayes factor is the free energy of the pooled subjects minus the sum of the groups' free energies.

    Parameters
    ----------
    evidence : DataFrame
        As for `compare`, with a column of group labels.
    group : str
        The name of that column.
    families : mapping of str to collection of str, optional
        The models of each family. Each model must be in exactly one.
    prior_count : float or mapping of str to float
        The Dirichlet prior count of each model, or of each family, whose models divide it equally. A mapping
        gives the count of every model.

    Returns
    -------
    BetweenGroupComparison
    """
    matrices = _split_evidence(evidence, group)
    subjects = pd.Index([subject for matrix in matrices.values() for subject in matrix.subjects])
    if subjects.has_duplicates:
        raise InputError(
            f"Subject '{subjects[subjects.duplicated()][0]}' appears at more than one level of '{group}'. "
            "Give different people different ids; for the same people, compare between conditions."
        )
    all_matrices = [build_evidence_matrix(evidence), *matrices.values()]
    selections = [_select_models(matrix, families, prior_count) for matrix in all_matrices]
    signs = np.array([1] + [-1] * len(matrices))
    log_bayes_factor = float(signs @ [selection.free_energy for selection in selections])
    sampled_log_bayes_factor = float(signs @ [selection.log_evidence for selection in selections])
    # A flagged selection's free energy is an estimate, which is not comparable with a lower bound.
    is_mixed = any(selection.flags for selection in selections)
    if is_mixed or abs(expit(log_bayes_factor) - expit(sampled_log_bayes_factor)) > MAX_PROBABILITY_ERROR:
        log_bayes_factor = sampled_log_bayes_factor
    pooled, *separate = (
        _build_group_comparison(matrix, selection, families)
        for matrix, selection in zip(all_matrices, selections, strict=True)
    )
    return BetweenGroupComparison(log_bayes_factor, dict(zip(matrices, separate, strict=True)), pooled)


def _compare_models(
    evidence: EvidenceMatrix, families: Families | None, prior_count: PriorCount
) -> GroupComparison:
    return _build_group_comparison(evidence, _select_models(evidence, families, prior_count), families)


def _select_models(
    evidence: EvidenceMatrix, families: Families | None, prior_count: PriorCount
) -> SelectionResult:
    family_codes = _encode_families(evidence.models, families)
    return infer_selection(
        evidence.values,
        family_codes,
        _build_prior_counts(evidence.models, family_codes, prior_count),
        check_models=True,
    )


def _build_group_comparison(
    evidence: EvidenceMatrix, selection: SelectionResult, families: Families | None
) -> GroupComparison:
    models = build_frequency_table(
        "model", evidence.models, selection.counts, selection.model_exceedance, selection.omnibus_risk
    )
    summed = evidence.values.sum(axis=1) if evidence.is_absolute else np.full(len(models), np.nan)
    models["summed_log_evidence"] = summed
    models["log10_bayes_factor"] = (summed - summed.max()) / np.log(10)
    attributions = pd.MultiIndex.from_product([evidence.subjects, evidence.models]).to_frame(
        index=False, name=["subject", "model"]
    )
    attributions["probability"] = selection.attributions.T.ravel()
    return GroupComparison(
        models,
        attributions,
        None if families is None else selection.summarize_families("family", families),
        selection.omnibus_risk,
        selection.free_energy,
        selection.null_free_energy,
        selection.flags,
    )


def _encode_families(models: pd.Index, families: Families | None) -> Array:
    """Return each model's family index. Without `families`, each model is a family."""
    if families is None:
        return np.arange(len(models))
    if len(families) < 2:
        raise InputError("A comparison of families needs at least two. Put every model in exactly one.")
    codes: dict[str, int] = {}
    for code, (name, members) in enumerate(families.items()):
        if isinstance(members, str) or len(members) == 0:
            raise InputError(f"Family '{name}' needs a list of at least one model.")
        for model in members:
            if model not in models:
                available = ", ".join(map(str, models))
                raise InputError(
                    f"Family '{name}' names the unknown model '{model}'. Choose from: {available}."
                )
            if codes.setdefault(model, code) != code:
                raise InputError(f"Model '{model}' is in two families. Put every model in exactly one.")
    for model in models:
        if model not in codes:
            raise InputError(f"Model '{model}' is in no family. Put every model in exactly one.")
    return np.array([codes[model] for model in models])


def _build_prior_counts(models: pd.Index, family_codes: Array, prior_count: PriorCount) -> Array:
    if isinstance(prior_count, Mapping):
        if set(prior_count) != set(models):
            raise InputError(
                f"`prior_count` must have a count for exactly these models: {', '.join(map(str, models))}; "
                f"got {dict(prior_count)}."
            )
        counts = np.array([prior_count[model] for model in models], dtype=float)
    else:
        counts = np.full(len(models), float(prior_count))
    low, high = PRIOR_COUNT_RANGE
    if not np.all((low <= counts) & (counts <= high)):
        raise InputError(f"`prior_count` must lie between {low:g} and {high:,.0f}; got {prior_count}.")
    return counts if isinstance(prior_count, Mapping) else counts / np.bincount(family_codes)[family_codes]


def _split_evidence(evidence: pd.DataFrame, column: str) -> dict[Hashable, EvidenceMatrix]:
    """Return the evidence matrix of each level of `column`; every level must have every model."""
    encode_label_column(evidence, "subject")
    _, models = encode_label_column(evidence, "model")
    codes, levels = encode_label_column(evidence, column)
    if len(levels) < 2:
        raise InputError(
            f"Column '{column}' holds only '{levels[0]}'. A comparison needs at least two levels."
        )
    matrices = {}
    for level, (_, rows) in zip(levels, evidence.groupby(codes), strict=True):
        _require_all_present("Model", models, pd.Index(rows["model"]), f"{column} '{level}'")
        try:
            matrices[level] = build_evidence_matrix(rows)
        except InputError as error:
            raise InputError(f"In {column} '{level}': {error}") from None
    return matrices


def _require_all_present(kind: str, required: pd.Index, present: pd.Index, location: str) -> None:
    missing = required[~required.isin(present)]
    if len(missing):
        raise InputError(
            f"{kind} '{missing[0]}' has no rows in {location}. Add them, or leave it out everywhere."
        )
