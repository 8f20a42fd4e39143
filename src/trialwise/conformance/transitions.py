"""The contract of a transition."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialwise.arrays import Array, Arrays
from trialwise.conformance.assertions import MAX_Z_SCORE, ConformanceChecks, are_close, assert_contract
from trialwise.data.trials import Trials
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.dynamics.core.nodes import Nodes
from trialwise.dynamics.core.transition import Transition
from trialwise.models.binding import BoundModel, bind_model
from trialwise.models.model import Model
from trialwise.observations.diffusion.model import Diffusion

DRAW_COUNT = 20_000
NODE_COUNT = 601
STEP_COUNT = 3
SETTING_SET_COUNT = 3
# The scales of the test functions, in node spacings.
TEST_FUNCTION_WIDTHS = (4, 16, 64, 256)
# The permitted discretization error in the expectation of a test function, whose range is [-1, 1].
DISCRETIZATION_TOLERANCE = 0.004


def build_transition_checks(transition: Transition, trials: Trials) -> ConformanceChecks:
    """Return the checks that apply to `transition`, by name."""
    case = _TransitionTestCase(transition, trials)
    checks: ConformanceChecks = {
        "sampling": case.check_sampling,
        "one step against many": case.check_multi_step_sampling,
    }
    if transition.has_matrix:
        checks |= {
            "probabilities": case.check_matrix_probabilities,
            "sampler against matrix": case.check_sampler_against_matrix,
        }
    return checks


@dataclass(frozen=True)
class _TransitionTestCase:
    """Binds the transition as the latent path of a diffusion model's drift."""

    transition: Transition
    trials: Trials

    @cached_property
    def bound(self) -> BoundModel:
        return bind_model(Model(Diffusion("accuracy"), drift=self.transition), self.trials)

    @cached_property
    def path(self) -> LatentPath:
        return next(iter(self.bound.latent_paths.values()))

    @cached_property
    def nodes(self) -> Nodes:
        node_count = self.path.space.state_count or NODE_COUNT
        values, spacing = np.linspace(*self.path.space.bounds, node_count, retstep=True)
        return Nodes(
            values, np.full(node_count, spacing), is_discrete=self.path.space.state_count is not None
        )

    def _sample_settings(self, rng: np.random.Generator) -> Iterator[Arrays]:
        for _ in range(SETTING_SET_COUNT):
            statics = self.bound.compute_statics(rng.uniform(-0.5, 1.5, (1, len(self.bound.priors))))
            yield self.path.get_settings(
                statics, 0.0 if self.path.context is None else rng.choice(self.path.context)
            )

    def _get_start_indices(self) -> Array:
        """Return the indices of the two boundary nodes and of one interior node."""
        return np.unique(np.rint(np.array([0, 0.4, 1]) * (len(self.nodes) - 1)).astype(int))

    def _sample_paths(self, start: int, settings: Arrays, rng: np.random.Generator) -> Array:
        batch_settings = {name: value.repeat(DRAW_COUNT) for name, value in settings.items()}
        previous = np.full(DRAW_COUNT, self.nodes.values[start])
        return self.transition.sample_steps(previous, STEP_COUNT, batch_settings, self.path.space, rng)

    def _evaluate_test_functions(self, x: Array, start: int) -> Array:
        """Odd and even functions of the distance from the start, at scales from a few nodes to all."""
        widths = self.nodes.spacing[0] * np.array([1] if self.nodes.is_discrete else TEST_FUNCTION_WIDTHS)
        distance = (x - self.nodes.values[start]) / widths[:, None]
        return np.concatenate([np.tanh(distance), np.exp(-0.5 * distance**2)])

    def check_sampling(self, rng: np.random.Generator) -> None:
        statics = self.bound.compute_statics(rng.standard_normal((5, len(self.bound.priors))))
        first, second = (self.path.sample(statics, np.random.default_rng(1), 5) for _ in range(2))
        assert_contract(are_close(first, second), "`sample` must draw only from the generator `rng`.")
        low, high = self.path.space.bounds
        assert_contract(((first >= low) & (first <= high)).all(), "Paths leave the bounds, or are NaN.")
        previous = first[:, 0].copy()
        step = self.transition.sample(previous, self.path.get_settings(statics), self.path.space, rng)
        assert_contract(np.shape(step) == (5,), "`sample` must give one value for each path.")
        assert_contract(are_close(previous, first[:, 0]), "`sample` mutates `previous`.")

    def check_multi_step_sampling(self, rng: np.random.Generator) -> None:
        start = self._get_start_indices()[1]
        space = self.path.space
        for settings in self._sample_settings(rng):
            x = np.full(DRAW_COUNT, self.nodes.values[start])
            batch_settings = {name: value.repeat(DRAW_COUNT) for name, value in settings.items()}
            for _ in range(STEP_COUNT):
                x = np.clip(self.transition.sample(x, batch_settings, space, rng), *space.bounds)
            stepwise = self._evaluate_test_functions(x, start)
            multi_step = self._evaluate_test_functions(self._sample_paths(start, settings, rng)[:, -1], start)
            error = np.sqrt((stepwise.var(axis=1) + multi_step.var(axis=1) + 4 / DRAW_COUNT) / DRAW_COUNT)
            differences = np.abs(stepwise.mean(axis=1) - multi_step.mean(axis=1))
            assert_contract(
                (differences < MAX_Z_SCORE * error).all(),
                f"`sample` and `sample_steps` disagree at {_format_settings(settings)}.",
            )

    def check_matrix_probabilities(self, rng: np.random.Generator) -> None:
        for settings in self._sample_settings(rng):
            scalar_settings = _get_scalar_settings(settings)
            space = self.path.space
            matrix = self.transition.matrix(self.nodes, scalar_settings, space)
            assert_contract(
                matrix.shape == (len(self.nodes),) * 2, "`matrix` needs a row and a column for each node."
            )
            assert_contract(
                (matrix >= 0).all() and are_close(matrix.sum(axis=1), np.ones(1)),
                "Each row of `matrix` must hold probabilities that sum to 1.",
            )
            if (jumps := self.transition.jumps(self.nodes, scalar_settings, space)) is not None:
                assert_contract(
                    ((jumps >= 0) & (jumps <= matrix + 1e-12)).all(), "`jumps` must be a part of `matrix`."
                )
            if "context" in scalar_settings:
                stacked = self.transition.compute_context_matrices(
                    self.nodes, scalar_settings, space, settings["context"]
                )
                assert_contract(
                    are_close(stacked[0], matrix), "`compute_context_matrices` and `matrix` disagree."
                )

    def check_sampler_against_matrix(self, rng: np.random.Generator) -> None:
        for settings in self._sample_settings(rng):
            matrix = self.transition.matrix(self.nodes, _get_scalar_settings(settings), self.path.space)
            for start in self._get_start_indices():
                probabilities = matrix[start]
                node_functions = self._evaluate_test_functions(self.nodes.values, start)
                for x in self._sample_paths(start, settings, rng).T:
                    sample_functions = self._evaluate_test_functions(x, start)
                    tolerance = (
                        MAX_Z_SCORE * sample_functions.std(axis=1) / np.sqrt(DRAW_COUNT)
                        + DISCRETIZATION_TOLERANCE
                    )
                    assert_contract(
                        (
                            np.abs(sample_functions.mean(axis=1) - node_functions @ probabilities) < tolerance
                        ).all(),
                        f"At {_format_settings(settings)}, steps from {self.nodes.values[start]:.3g} "
                        "follow one distribution by `sample`, and another by `log_density` or `matrix`.",
                    )
                    probabilities = probabilities @ matrix


def _get_scalar_settings(settings: Arrays) -> dict[str, float]:
    return {name: float(value[0]) for name, value in settings.items()}


def _format_settings(settings: Arrays) -> str:
    return (
        ", ".join(f"{name}={value:.3g}" for name, value in _get_scalar_settings(settings).items())
        or "its defaults"
    )
