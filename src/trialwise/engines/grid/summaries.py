"""From smoothed marginals on nodes to trajectories and joint draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.discretization.quantiles import compute_marginal_quantiles
from trialwise.dynamics.core.expressions import Latents, TrialExpression
from trialwise.dynamics.core.nodes import Nodes
from trialwise.engines.grid.forward_backward import SmoothingResult
from trialwise.engines.grid.likelihood_tables import evaluate_on_nodes, group_trials_by_paths
from trialwise.engines.options import InferenceOptions
from trialwise.engines.posterior_builder import build_event_trajectory, build_stratified_trajectory
from trialwise.models.binding import BoundModel
from trialwise.results.posterior import Trajectory


@dataclass
class SmoothingAccumulator:
    """Averages the smoothings of several draws of the static parameters, one at a time."""

    bound: BoundModel
    nodes: Mapping[str, Nodes]
    # For each expression, the summed (predicted, filtered, smoothed) means and the smoothed second moment.
    moment_sums: dict[str, Array] = field(default_factory=dict)
    jump_sums: dict[str, Array] = field(default_factory=dict)
    joint_draws: list[Latents] = field(default_factory=list)
    stratified_draws: list[Arrays] = field(default_factory=list)

    def add_smoothing(self, statics: Arrays, smoothing: SmoothingResult, levels: Array) -> None:
        """Add the smoothing at `statics`. `levels` has the quantile level of each of its joint draws."""
        draw_count = len(levels)
        for name, expression in self.bound.reported_expressions.items():
            if expression.latent_paths:
                self.moment_sums[name] = self.moment_sums.get(name, 0) + draw_count * self._compute_moments(
                    expression, statics, smoothing
                )
        for name, latent_path in self.bound.latent_paths.items():
            if (
                probabilities := latent_path.compute_jump_probabilities(self.nodes[name], statics)
            ) is not None:
                indices = smoothing.path_indices[name]
                jump_sum = probabilities[
                    latent_path.distinct_transitions[1][1:], indices[:, :-1], indices[:, 1:]
                ].sum(axis=0)
                self.jump_sums[name] = self.jump_sums.get(name, 0) + np.concatenate([[0], jump_sum])
        paths = {name: nodes.values[smoothing.path_indices[name]] for name, nodes in self.nodes.items()}
        self.joint_draws.append(
            Latents({name: np.repeat(value, draw_count) for name, value in statics.items()}, paths)
        )
        self.stratified_draws.append(
            {
                name: compute_marginal_quantiles(nodes, smoothing.smoothed[name], levels)
                for name, nodes in self.nodes.items()
            }
        )

    def _compute_moments(
        self, expression: TrialExpression, statics: Arrays, smoothing: SmoothingResult
    ) -> Array:
        """Return the (4, trial) moments. Paths that add up in `expression` are treated as independent."""
        moments = np.zeros((4, len(self.bound.trials)))
        for path_names, trial_mask in group_trials_by_paths(expression):
            values = evaluate_on_nodes(expression, path_names, self.nodes, statics)
            averaged = (smoothing.predicted, smoothing.filtered, smoothing.smoothed, smoothing.smoothed)
            for row, table, marginals in zip(
                moments, (values, values, values, values**2), averaged, strict=True
            ):
                for path_name in path_names:
                    table = np.einsum("tn...,tn->t...", table, marginals[path_name])
                np.copyto(row, table, where=trial_mask)
        return moments

    def build_draws_and_trajectories(
        self, options: InferenceOptions, rng: np.random.Generator
    ) -> tuple[Latents, dict[str, Trajectory]]:
        """Return the joint draws in random order, and the trajectories that depend on a latent path."""
        order = rng.permutation(options.draws)
        statics = _concatenate_draws([part.statics for part in self.joint_draws], order)
        draws = Latents(statics, _concatenate_draws([part.latent_paths for part in self.joint_draws], order))
        stratified = Latents(statics, _concatenate_draws(self.stratified_draws, order))
        trajectories = {}
        for name, total in self.moment_sums.items():
            expression = self.bound.reported_expressions[name]
            moments = total / options.draws
            reads_several_paths = any(
                len(path_names) > 1 for path_names, _ in group_trials_by_paths(expression)
            )
            values = expression.evaluate(draws if reads_several_paths else stratified)
            if reads_several_paths:
                moments[2:] = values.mean(axis=0), np.square(values).mean(axis=0)
            trajectories[name] = build_stratified_trajectory(moments, values, options.levels)
        for name, total in self.jump_sums.items():
            trajectories[f"{name}[jump]"] = build_event_trajectory(total / options.draws, options)
        return draws, trajectories


def _concatenate_draws(parts: Sequence[Arrays], order: Array) -> dict[str, Array]:
    return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}
