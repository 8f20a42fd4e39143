"""What every engine returns for one subject and one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.results.flags import Flag


@dataclass(frozen=True)
class Trajectory:
    """The posterior summaries of one series.

    All summaries average over the static parameters' posterior, which is conditioned on all trials.

    Attributes
    ----------
    mean, sd : (trial,) array
        Smoothed: given all trials.
    quantiles : (level, trial) array
        Smoothed.
    filtered : (trial,) array
        The mean given the trials up to and including each one.
    predicted : (trial,) array
        The mean given the trials before each one.
    """

    mean: Array
    sd: Array
    quantiles: Array
    filtered: Array
    predicted: Array

    @staticmethod
    def from_draws(draws: Array, levels: Sequence[float], trial_count: int) -> Trajectory:
        """Summarize equally weighted (draw, trial or 1) values. `filtered` and `predicted` equal `mean`."""
        mean = np.broadcast_to(draws.mean(axis=0), trial_count)
        sd = np.broadcast_to(draws.std(axis=0), trial_count)
        # Sorting is several times faster than the selection algorithm of np.quantile.
        sorted_draws = np.sort(draws.T.copy()).T
        ranks = np.multiply(levels, len(draws) - 1)
        lower, upper = sorted_draws[np.floor(ranks).astype(int)], sorted_draws[np.ceil(ranks).astype(int)]
        quantiles = lower + (ranks % 1)[:, None] * (upper - lower)
        return Trajectory(mean, sd, np.broadcast_to(quantiles, (len(levels), trial_count)), mean, mean)


@dataclass(frozen=True)
class StaticSample:
    """The importance sample of the static parameters. Densities are on the parameters' natural scales.

    Attributes
    ----------
    values : dict of str to (sample,) array
        The draws of each inferred static parameter.
    log_prior, log_proposal, log_likelihood : (sample,) array
        A draw's log weight is log_prior + log_likelihood - log_proposal.
    predictive : (sample, trial) array
        log p(trial | earlier trials, draw). A large sample keeps only its first rows, which are themselves a
        sample from the proposal.
    """

    values: dict[str, Array]
    log_prior: Array
    log_proposal: Array
    log_likelihood: Array
    predictive: Array

    @property
    def weights(self) -> Array:
        """The (sample,) importance weights, which sum to 1."""
        log_weights = self.log_prior + self.log_likelihood - self.log_proposal
        weights = np.exp(log_weights - log_weights.max())
        return weights / weights.sum()

    def summarize_parameter(self, name: str, levels: Sequence[float]) -> tuple[float, float, Array]:
        """Return the posterior mean, SD and (level,) quantiles of the static parameter `name`."""
        order = np.argsort(self.values[name])
        values, weights = self.values[name][order], self.weights[order]
        values, weights = values[weights > 0], weights[weights > 0]
        mean = weights @ values
        quantiles = np.interp(levels, np.cumsum(weights) - weights / 2, values)
        return float(mean), float(np.sqrt(weights @ (values - mean) ** 2)), quantiles


@dataclass(frozen=True)
class ModelProbability:
    """A classifier ensemble's estimate of a model's posterior probability among the network's models.

    Attributes
    ----------
    log_probability : float
        The natural logarithm of the ensemble's probability.
    member_log_probabilities : tuple of float
        The same according to each member of the ensemble.
    """

    log_probability: float
    member_log_probabilities: tuple[float, ...]


@dataclass(frozen=True)
class CueEvidence:
    """The evidence of one cue's trials, for a model whose cues share no parameter.

    Attributes
    ----------
    trials : int
        The number of the cue's trials in the likelihood.
    log_evidence, error : float
        The log evidence and its standard error, in nats.
    free_energy : float or None
        The variational Laplace approximation of `log_evidence`, if the model supports it.
    parameter_names : dict of str to str
        The name of each of the cue's parameters, by the name that all cues share.
    """

    trials: int
    log_evidence: float
    error: float
    free_energy: float | None = None
    parameter_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Posterior:
    """The joint posterior and the evidence of one model for one subject.

    Attributes
    ----------
    engine : str
        The name of the engine that computed it.
    log_evidence, error : float
        The log evidence and its standard error, discretization included, in nats. NaN unless `has_evidence`.
    sample : StaticSample
        The weighted draws of the static parameters.
    statics : dict of str to (draw,) array
        Equally weighted draws of the inferred static parameters.
    paths : mapping of str to (draw, trial) array
        The same draws of every series; (draw, 1) for a constant one. Large ones may be computed on access.
    latent_paths : dict of str to (draw, trial) array
        The same draws of those latent paths that differ from the series of the same name.
    levels : tuple of float
        The probabilities of the trajectories' quantiles.
    trajectories : dict of str to Trajectory
        Summaries of the series, and of the probabilities of events such as "lapse".
    flags : tuple of Flag
    diagnostics : dict
        JSON-serializable details of the computation.
    model_probability : ModelProbability or None
        The result of an engine that classifies models and provides no evidence.
    free_energy : float or None
        The variational Laplace approximation of `log_evidence`, if the model supports it.
    cues : dict of str to CueEvidence
        The evidence of each cue, if the cues were fitted separately.
    """

    engine: str
    log_evidence: float
    error: float
    sample: StaticSample
    statics: dict[str, Array]
    paths: Arrays
    latent_paths: dict[str, Array]
    levels: tuple[float, ...]
    trajectories: dict[str, Trajectory]
    flags: tuple[Flag, ...] = ()
    diagnostics: dict[str, object] = field(default_factory=dict)
    model_probability: ModelProbability | None = None
    free_energy: float | None = None
    cues: dict[str, CueEvidence] = field(default_factory=dict)

    @property
    def has_evidence(self) -> bool:
        """Whether `log_evidence` and `error` are defined. If not, `model_probability` is."""
        return self.model_probability is None

    @property
    def log_probability(self) -> float:
        """The model's log probability, up to a constant that a subject's models share."""
        if self.model_probability is None:
            return self.log_evidence
        return self.model_probability.log_probability

    def get_latent_path(self, name: str) -> Array:
        """Return the (draw, trial) draws of the latent path `name`."""
        return self.latent_paths[name] if name in self.latent_paths else self.paths[name]
