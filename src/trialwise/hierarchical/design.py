"""The priors and transforms that the subjects of a hierarchical model share."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from trialwise.dynamics.core.linear_transform import LinearTransform
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.priors import Prior


@dataclass(frozen=True)
class StaticParameterSpec:
    """One subject's static parameters: the priors of those to be inferred, and the names of the others."""

    priors: Mapping[str, Prior]
    fixed_names: frozenset[str]
    transforms: tuple[LinearTransform, ...]

    @staticmethod
    def from_bound_model(bound: BoundModel) -> StaticParameterSpec:
        return StaticParameterSpec(bound.priors, frozenset(bound.fixed_values), bound.transforms)


def select_common_priors(subjects: Mapping[str, StaticParameterSpec]) -> dict[str, Prior]:
    """Return one prior for each static parameter: of the subjects' priors, the one of median width.

    They differ only if an observation model's or a learner's default follows the subject's data.

    Raises
    ------
    InputError
        If there is no parameter to pool, or one has different meanings or bounds between subjects.
    """
    subjects_by_parameter: dict[str, list[str]] = {}
    for subject, spec in subjects.items():
        for name in spec.priors:
            subjects_by_parameter.setdefault(name, []).append(subject)
    if not subjects_by_parameter:
        raise InputError("it has no unknown static parameter, so there is nothing to pool.")
    priors = {}
    for name, parameter_subjects in subjects_by_parameter.items():
        _require_same_reference_level(name, parameter_subjects[0], subjects)
        candidates = [subjects[subject].priors[name] for subject in parameter_subjects]
        for subject, prior in zip(parameter_subjects, candidates, strict=True):
            if prior.support != candidates[0].support:
                raise InputError(
                    f"{name} has other bounds for subject {subject} than for subject "
                    f"{parameter_subjects[0]}. Give it a prior."
                )
        candidates.sort(key=lambda prior: float(np.ptp(prior.quantile([0.25, 0.75]))))
        priors[name] = candidates[len(candidates) // 2]
    return priors


def _require_same_reference_level(
    name: str, first_subject: str, subjects: Mapping[str, StaticParameterSpec]
) -> None:
    """A subject may lack a level, but not the reference level."""
    for subject, spec in subjects.items():
        if name in spec.fixed_names:
            raise InputError(
                f"subject {first_subject} has {name}, and subject {subject} did not see the same levels, "
                "so their parameters have different meanings. Give each level its own value, with "
                "By(column), or exclude the subject with `where`."
            )


def collect_transforms(subjects: Mapping[str, StaticParameterSpec]) -> list[LinearTransform]:
    """Return each transform once. Subjects share one coding, so those with the same names are equal."""
    return list(
        {transform.names: transform for spec in subjects.values() for transform in spec.transforms}.values()
    )
