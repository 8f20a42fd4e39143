"""Joint draws from a network's posterior, restricted to the support of the likelihood."""

from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.neural import mixtures, path_sampling
from trialwise.engines.neural.encoder import SmootherOutput
from trialwise.engines.neural.network import Network
from trialwise.engines.neural.support import LikelihoodSupport
from trialwise.errors import FitError
from trialwise.models.binding import BoundModel

_PILOT_DRAW_COUNT = 8
_PILOT_SD_FACTOR = 1.5  # Pilot draws are overdispersed relative to the network's marginals.
_MIN_REJECTION_BATCH_SIZE = 200
_MAX_REJECTION_ROUNDS = 50


@dataclass(frozen=True)
class NetworkSampler:
    """Sampler of one subject's posterior. `model_indicator` is the (1, model) one-hot code of `bound`."""

    network: Network
    bound: BoundModel
    smoothed: SmootherOutput
    model_indicator: Array

    def find_support(self, rng: np.random.Generator) -> LikelihoodSupport:
        """Return the parameters' upper limits, evaluated at pilot draws from the marginals."""
        mean, sd = self.smoothed.mean[..., None], self.smoothed.sd[..., None]
        paths = mean + _PILOT_SD_FACTOR * sd * rng.standard_normal((len(mean), 1, _PILOT_DRAW_COUNT))
        low, high, is_discrete = self.network.fixed_arrays["slots"][..., None, None]
        paths = np.clip(np.where(is_discrete, np.rint(paths), paths), low, high)
        scores = self._draw_scores(_PILOT_DRAW_COUNT, {}, rng)
        return LikelihoodSupport.from_pilot_draws(self.bound, self.to_latents(scores, paths))

    def draw_joint_sample(
        self, support: LikelihoodSupport, draw_count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, int]:
        """Return (static, draw) normal scores, (axis, trial, draw) paths, and the number of distinct draws.

        Each conditional is truncated at its limit. Where a limit constrains several variables jointly, such
        as the coefficients of a regression, draws with zero likelihood are rejected instead.
        """
        score_limits = support.find_score_limits()
        accepted = []
        accepted_count = 0
        for round_index in range(_MAX_REJECTION_ROUNDS):
            batch_size = max(draw_count, _MIN_REJECTION_BATCH_SIZE) if round_index else draw_count
            scores = self._draw_scores(batch_size, score_limits, rng)
            paths = self._draw_paths(scores, support, rng)
            is_supported = support.compute_support_mask(self.to_latents(scores, paths), batch_size)
            if round_index == 0 and is_supported.all():
                return scores, paths, draw_count
            accepted.append((scores[:, is_supported], paths[..., is_supported]))
            accepted_count += int(is_supported.sum())
            if accepted_count >= draw_count:
                break
        if not accepted_count:
            raise FitError(
                "Every draw of the network gives some trial zero likelihood. Use an exact engine, allow "
                "lapses, or train the network longer."
            )
        indices = np.arange(draw_count) % accepted_count
        scores, paths = (
            np.concatenate(arrays, axis=-1)[..., indices] for arrays in zip(*accepted, strict=True)
        )
        return scores, paths, min(accepted_count, draw_count)

    def to_latents(self, scores: Array, paths: Array) -> Latents:
        """Return the model's static parameters and latent paths, from arrays in the network's layout."""
        layout = self.network.layout
        latent_paths = {
            name: paths[layout.get_axis_index(path)].T for name, path in self.bound.latent_paths.items()
        }
        return Latents(self._to_statics(scores), latent_paths)

    def _to_statics(self, scores: Array) -> dict[str, Array]:
        rows = [self.network.layout.statics.index(name) for name in self.bound.priors]
        return self.bound.compute_statics(scores[rows].T.astype(float))

    def _draw_scores(self, draw_count: int, limits: dict[str, float], rng: np.random.Generator) -> Array:
        network = self.network
        static_mask = network.fixed_arrays["has_static"][self.model_indicator[0].argmax()]
        upper_limits = np.array([limits.get(name, np.inf) for name in network.layout.statics])
        return mixtures.draw_scores(
            network.layers, self.smoothed.summary, static_mask, upper_limits, draw_count, rng
        )

    def _draw_paths(self, scores: Array, support: LikelihoodSupport, rng: np.random.Generator) -> Array:
        layout = self.network.layout
        upper_limits = {
            layout.get_axis_index(self.bound.latent_paths[name]): limit.T.astype(np.float32)
            for name, limit in support.find_path_limits(self._to_statics(scores)).items()
        }
        transitions = layout.compute_cumulative_transitions(self.bound)
        return path_sampling.draw_paths(
            self.network.layers, self.smoothed, transitions, scores, self.model_indicator, upper_limits, rng
        )
