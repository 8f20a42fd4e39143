"""The metadata and summaries of a fit, without its draws."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from trialwise.arrays import Array
from trialwise.data.trials import Trials
from trialwise.results.flags import Flag
from trialwise.results.posterior import CueEvidence, Trajectory


@dataclass(frozen=True, slots=True)
class FitRecord:
    """A fit's row in the evidence table. A study keeps only these in memory. Field names are stored.

    Attributes
    ----------
    subject, model, engine : str
    fingerprint : dict of str to str
        A digest of each input that the result depends on.
    log_evidence, error : float
        The log evidence and its standard error, in nats. NaN unless `has_evidence`.
    log_probability : float
        The model's log probability, up to a constant that the subject's models share.
    scored : str
        The likelihood's comparability key. Evidence is comparable only between equal keys.
    flags : tuple of Flag
    files : tuple of str
        The files that the subject's trials were read from.
    free_energy : float or None
        The variational Laplace approximation of `log_evidence`, if the model supports it.
    cues : tuple of str
        The cues that were fitted separately.
    members : tuple of float
        For a network, the log probability according to each classifier.
    columns : tuple of str
        The user's columns that the fit stores; empty for format 1, which stores all of them.
    reference_points : dict
        For each static parameter, the subject's levels, centres and scales that define it.
    """

    subject: str
    model: str
    fingerprint: dict[str, str]
    engine: str
    log_evidence: float
    error: float
    log_probability: float
    scored: str
    flags: tuple[Flag, ...]
    files: tuple[str, ...]
    free_energy: float | None = None
    cues: tuple[str, ...] = ()
    members: tuple[float, ...] = ()
    columns: tuple[str, ...] = ()
    reference_points: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def has_evidence(self) -> bool:
        """Whether `log_evidence` and `error` are defined. A network provides only `log_probability`."""
        return not self.members

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> FitRecord:
        fields = json.loads(text)
        flags = tuple(Flag(**flag) for flag in fields.pop("flags"))
        fields = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
        return FitRecord(flags=flags, **fields)


@dataclass(frozen=True, eq=False)
class FitSummary:
    """The part of a fit that tables and figures need, which is small and fast to read.

    Attributes
    ----------
    record : FitRecord
    levels : tuple of float
        The probabilities of the quantiles.
    parameters : dict of str to list of float
        The mean, SD and quantiles of each inferred static parameter.
    series_names : tuple of str
    observation_parameter_names : tuple of str
        The observation model's parameters, which come first in `series_names`.
    estimates : (series, statistic, trial) array
        The statistics are the mean, SD, filtered mean, predicted mean, and then the quantiles.
    trials : Trials
    diagnostics, cues : dict
        As in Posterior.
    component_series : dict of str to list of str
        For each of the observation model's parameters, the series that contribute to it.
    learner_series : dict of str to dict of str to str
        For each learner, the series of each of its outputs.
    coefficient_series : list of str
        The series that are coefficients of a regression.
    state_series : dict of str to list of str
        For each chain of hidden states, the series of each state's probability.
    scales : dict of str to str
        The scale of each of `parameters`: "identity", "log" or "logit". Earlier releases did not store it.
    """

    record: FitRecord
    levels: tuple[float, ...]
    parameters: dict[str, list[float]]
    series_names: tuple[str, ...]
    observation_parameter_names: tuple[str, ...]
    estimates: Array
    trials: Trials
    diagnostics: dict[str, Any]
    cues: dict[str, CueEvidence] = field(default_factory=dict)
    component_series: dict[str, list[str]] = field(default_factory=dict)
    learner_series: dict[str, dict[str, str]] = field(default_factory=dict)
    coefficient_series: list[str] = field(default_factory=list)
    state_series: dict[str, list[str]] = field(default_factory=dict)
    scales: dict[str, str] = field(default_factory=dict)

    @property
    def trajectories(self) -> dict[str, Trajectory]:
        return {
            name: Trajectory(
                mean=rows[0], sd=rows[1], filtered=rows[2], predicted=rows[3], quantiles=rows[4:]
            )
            for name, rows in zip(self.series_names, self.estimates, strict=True)
        }


@dataclass(frozen=True)
class Provenance:
    """The settings that reproduce a fit. Field names are stored.

    Attributes
    ----------
    model, options : JSON value
        The results of `serialize_model`.
    time_scale : float
        In seconds.
    seed : int
    version : str
        The version of the source code.
    time_scale_given : bool
        False if `time_scale` was computed from the trials, so that a forecast must compute its own.
    design_state : JSON value
        The result of `serialize_design_state`.
    """

    model: Any
    options: Any
    time_scale: float
    seed: int
    version: str
    time_scale_given: bool = False
    design_state: Any = None
