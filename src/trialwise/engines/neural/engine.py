"""The neural engine: one subject's posterior and model probability from a trained network."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy import special

from trialwise.arrays import Array
from trialwise.dynamics.core.design_state import DesignState
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.costs import estimate_neural_seconds
from trialwise.engines.diagnostics import add_posterior_diagnostics
from trialwise.engines.neural import encoder, out_of_distribution
from trialwise.engines.neural.layout import NetworkDataset, extract_covariates, extract_outcomes
from trialwise.engines.neural.model_identity import DEFAULT_DESIGN_VERSION, DESIGN_VERSION_KEY
from trialwise.engines.neural.network import BUNDLED_NETWORK_DIRECTORY, EnsemblePrediction, Network
from trialwise.engines.neural.sampling import NetworkSampler
from trialwise.engines.neural.support import LikelihoodSupport
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import build_event_trajectory, select_distinct_latent_paths
from trialwise.errors import FitError, InputError
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.models.pickling import PickledByValue
from trialwise.results.flags import Flag
from trialwise.results.posterior import ModelProbability, Posterior, StaticSample, Trajectory

# The SD of the members' probabilities exceeds this on about 1% of the bundled network's simulations.
MAX_ENSEMBLE_SD = 0.2


@dataclass(frozen=True)
class NeuralEngine:
    """An `Engine` that runs a trained network. Each process loads the weights from disk.

    Attributes
    ----------
    network_directory : Path or None
        The network's directory; None for the network bundled with the process's own installation.
    fingerprint : str
        The network's digest.
    time_scale : float
        The time scale of the training simulations, in seconds.
    models : PickledByValue of list of Model
        All models of the study, because the classifiers read the covariates of each.
    """

    network_directory: Path | None
    fingerprint: str
    time_scale: float
    models: PickledByValue[list[Model]]

    name = "neural"
    provides_evidence = False
    supports_recording = False
    reads_all_model_columns = True

    @staticmethod
    def load(network_directory: str | os.PathLike[str] | None, models: Sequence[Model]) -> NeuralEngine:
        """Return the engine that fits `models` with the network in `network_directory`."""
        path = None if network_directory is None else Path(network_directory).expanduser().absolute()
        network = Network.load(path or BUNDLED_NETWORK_DIRECTORY)
        return NeuralEngine(path, network.digest, network.layout.time_scale, PickledByValue(list(models)))

    def resolve_time_scale(self, requested: float | None) -> float:
        if requested not in (None, self.time_scale):
            raise InputError(
                f"The network was trained with a time scale of {self.time_scale:g} s, not {requested:g}. "
                "Omit `time_scale`, or train a network with that value."
            )
        return self.time_scale

    def adapt_model(self, model: Model) -> Model:
        identities = self._load_network().identity["models"].values()
        version = max(identity.get(DESIGN_VERSION_KEY, DEFAULT_DESIGN_VERSION) for identity in identities)
        return model.with_design_state(DesignState(version=version))

    def validate_model(self, bound: BoundModel) -> None:
        self._build_validated_covariates(self._load_network(), bound)

    def estimate_cpu_seconds(self, bound: BoundModel) -> float:
        return estimate_neural_seconds(bound)

    def infer_posterior(
        self, bound: BoundModel, options: InferenceOptions, rng: np.random.Generator
    ) -> Posterior:
        network = self._load_network()
        return infer_posterior(network, bound, self._build_validated_covariates(network, bound), options, rng)

    def _load_network(self) -> Network:
        network = Network.load(self.network_directory or BUNDLED_NETWORK_DIRECTORY)
        if network.digest != self.fingerprint:
            raise FitError("The network changed during this run. Start the fit again.")
        return network

    def _build_validated_covariates(self, network: Network, bound: BoundModel) -> Array:
        """Return the covariate matrix; raise InputError if the model or the data are unsupported."""
        name = network.resolve_model_name(bound)
        try:
            covariates = build_network_covariates(network, {name: bound})
        except InputError:  # The classifiers also read the other models' columns.
            bound_models = (
                bind_model(self.adapt_model(model), bound.trials, self.time_scale)
                for model in self.models.value
            )
            covariates = build_network_covariates(
                network, {network.resolve_model_name(other): other for other in bound_models}
            )
        dataset = NetworkDataset(extract_outcomes(bound), covariates)
        out_of_distribution.validate_training_range(network, dataset)
        return covariates


def build_network_covariates(network: Network, models: Mapping[str, BoundModel]) -> Array:
    """Return one subject's (trial, covariate) inputs. The keys of `models` are the network's model names."""
    columns = extract_covariates(models)
    known_names = {name for names in network.layout.covariates for name in names}
    for name, column in columns.items():
        if name not in known_names and np.ptp(column) > 0:
            raise InputError(
                f"The column {name!r} varies in these data and did not in the network's training. "
                "Train a network with these data as `design`."
            )
    return network.layout.build_covariate_matrix(columns)


def infer_posterior(
    network: Network,
    bound: BoundModel,
    covariates: Array,
    options: InferenceOptions,
    rng: np.random.Generator,
) -> Posterior:
    """Run `network` on one subject, without the range checks of `NeuralEngine.validate_model`.

    Parameters
    ----------
    network : Network
    bound : BoundModel
        One of the network's models.
    covariates : (trial, covariate) array
        From `build_network_covariates`.
    options : InferenceOptions
        `accuracy` has no effect.
    rng : numpy.random.Generator

    Returns
    -------
    Posterior
        It has a `model_probability`, and no evidence.
    """
    layout = network.layout
    model_index = layout.models.index(network.resolve_model_name(bound))
    dataset = NetworkDataset(extract_outcomes(bound), covariates)
    inputs, encoded = network.encode_datasets([dataset])
    ood_score = out_of_distribution.compute_ood_score(network, dataset, encoded.summary)
    flags = out_of_distribution.check_ood_score(ood_score)
    prediction = network.classify_encoded(inputs, encoded)
    flags += _check_ensemble_disagreement(prediction, model_index)
    if problems := network.history.get("problems"):
        flags.append(Flag("undertrained", "", f"The network failed a check after training. {problems[0]}"))
    empty, no_predictive = np.empty(0), np.empty((0, len(covariates)))
    posterior = Posterior(
        engine=NeuralEngine.name,
        log_evidence=np.nan,
        error=np.nan,
        sample=StaticSample(dict.fromkeys(bound.priors, empty), empty, empty, empty, no_predictive),
        statics={},
        paths={},
        latent_paths={},
        levels=options.levels,
        trajectories={},
        flags=tuple(flags),
        diagnostics={"strangeness": ood_score, "static_draws": options.draws, "network": network.digest},
        model_probability=ModelProbability(
            float(prediction.log_probabilities[0, model_index]),
            tuple(prediction.member_log_probabilities[0, :, model_index].tolist()),
        ),
    )
    if not options.draws:
        return posterior

    indicator = np.eye(len(layout.models), dtype=np.float32)[[model_index]]
    smoothed = encoder.compute_smoothed_marginals(network.layers, network.size, inputs, encoded, indicator)
    sampler = NetworkSampler(network, bound, smoothed, indicator)
    support = sampler.find_support(rng)
    scores, path_draws, distinct_count = sampler.draw_joint_sample(support, options.draws, rng)
    flags += out_of_distribution.check_prior_tails(layout.statics, scores)
    if distinct_count < options.draws:
        detail = f"Nearly all its draws had zero likelihood, so {distinct_count} distinct ones are repeated."
        flags.append(Flag("undertrained", "", detail))
    latents = sampler.to_latents(scores, path_draws)
    causal_means = encoder.compute_filtered_means(network.layers, network.size, inputs, indicator)
    paths, trajectories = _build_paths_and_trajectories(network, support, latents, causal_means, options)
    if bound.has_lapses:
        lapse_probability = special.expit(smoothed.lapse_logits) * ~np.isnan(dataset.outcomes["rt"])
        trajectories["lapse"] = build_event_trajectory(lapse_probability, options)

    statics = {name: latents.statics[name] for name in bound.priors}
    # The prior as proposal and a constant likelihood give equal weights, and allow prior reweighting.
    log_likelihood = np.zeros(options.draws)
    log_prior = log_likelihood + bound.compute_log_prior(statics)
    posterior = replace(
        posterior,
        sample=StaticSample(statics, log_prior, log_prior, log_likelihood, no_predictive),
        statics=statics,
        paths=paths,
        latent_paths=select_distinct_latent_paths(latents, paths),
        trajectories=trajectories,
        flags=tuple(flags),
    )
    return add_posterior_diagnostics(bound, posterior, options, rng)


def _build_paths_and_trajectories(
    network: Network,
    support: LikelihoodSupport,
    latents: Latents,
    causal_means: tuple[Array, Array],
    options: InferenceOptions,
) -> tuple[dict[str, Array], dict[str, Trajectory]]:
    bound = support.bound
    paths, trajectories = {}, {}
    for name, expression in bound.reported_expressions.items():
        values = expression.evaluate(latents)
        paths[name] = np.broadcast_to(values, (options.draws, values.shape[1])).astype(np.float32)
        trajectory = Trajectory.from_draws(paths[name], options.levels, len(bound.trials))
        if expression.latent_paths:
            limits = _get_series_limits(bound, name, values, latents)
            series_index = network.layout.series.index(name)
            filtered, predicted = (np.clip(means[:, series_index], *limits) for means in causal_means)
            # Only the filtered mean is conditioned on its own trial's response time.
            filtered = np.minimum(filtered, support.upper_limits.get(name, np.inf))
            trajectory = replace(trajectory, filtered=filtered, predicted=predicted)
        trajectories[name] = trajectory
    return paths, trajectories


def _get_series_limits(bound: BoundModel, name: str, values: Array, latents: Latents) -> tuple[float, float]:
    """Return the range of the reported series `name`, whose draws are `values`."""
    is_parameter = name in bound.declarations
    if name in bound.latent_paths and (
        not is_parameter or np.array_equal(values, latents.latent_paths[name])
    ):
        return bound.latent_paths[name].space.bounds
    return bound.declarations[name].limits if is_parameter else (-np.inf, np.inf)


def _check_ensemble_disagreement(prediction: EnsemblePrediction, model_index: int) -> list[Flag]:
    if prediction.probability_sd[0, model_index] < MAX_ENSEMBLE_SD:
        return []
    probabilities = np.exp(prediction.member_log_probabilities[0, :, model_index])
    detail = (
        f"The {len(probabilities)} classifiers give this model probabilities from {probabilities.min():.2f} "
        f"to {probabilities.max():.2f}."
    )
    return [Flag("disagreement", "", detail)]
