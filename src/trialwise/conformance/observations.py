"""The contract of an observation model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from trialwise.arrays import Array, Arrays
from trialwise.conformance.assertions import (
    MAX_Z_SCORE,
    ConformanceChecks,
    are_all_close,
    are_close,
    assert_contract,
    check_parameter_ranges,
    sample_typical_values,
)
from trialwise.data.trials import Trials
from trialwise.dynamics.core.parameter import Parameter
from trialwise.dynamics.core.transition import compute_finite_bounds
from trialwise.models.binding import compute_median_rt
from trialwise.observations.base import ObservationModel

DRAW_COUNT = 40_000
PARAMETER_SET_COUNT = 4
# A discrete outcome with fewer draws is not compared with its density.
MIN_CATEGORY_DRAWS = 200
# Further parameters share a dimension, so that the grid has at most 2**8 cells.
MAX_GRID_DIMENSIONS = 8
QUADRATURE_NODE_COUNT = 16


def build_observation_checks(model: ObservationModel, trials: Trials) -> ConformanceChecks:
    """Return the checks that apply to `model`, by name."""
    case = _ObservationTestCase(model, trials)
    checks: ConformanceChecks = {
        "ranges": lambda _: check_parameter_ranges(case.parameters),
        "outcomes": case.check_outcomes,
        "sampling": case.check_sampling,
    }
    if model.implements_method("log_density"):
        checks |= {"batches": case.check_broadcasting, "sampler against density": case.check_density}
    if model.implements_method("factors"):
        checks["factors"] = case.check_factors
    if model.timed and model.implements_method("log_survival"):
        checks["survival"] = case.check_survival
    if model.timed and model.implements_method("log_cdf"):
        checks["distribution function"] = case.check_distribution_function
    return checks


@dataclass(frozen=True)
class _ObservationTestCase:
    model: ObservationModel
    trials: Trials

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return self.model.parameters(self.trials, compute_median_rt(self.trials))

    @cached_property
    def inputs(self) -> Arrays:
        """The model's inputs on the answered trials."""
        return {name: rows[self._answered_indices] for name, rows in self.model.inputs(self.trials).items()}

    @cached_property
    def _answered_indices(self) -> Array:
        return np.flatnonzero(self.trials["scored"] & ~self.trials["missed"])

    def _sample_parameter_values(self, batch_size: int, rng: np.random.Generator) -> Arrays:
        return sample_typical_values(self.parameters, (batch_size, len(self._answered_indices)), rng)

    def _simulate_data(self, rng: np.random.Generator) -> Arrays:
        outcomes = self.model.sample(self.inputs, self._sample_parameter_values(1, rng), rng)
        return {
            **self.inputs,
            **{name: np.asarray(draws[0], dtype=float) for name, draws in outcomes.items()},
        }

    def _simulate_single_trial(self, rng: np.random.Generator) -> tuple[Arrays, Arrays, Arrays]:
        """Return a random trial's inputs, one parameter set, and `DRAW_COUNT` outcomes."""
        trial = rng.integers(len(self._answered_indices), size=1)
        inputs = {name: rows[trial] for name, rows in self.inputs.items()}
        values = sample_typical_values(self.parameters, (1, 1), rng)
        draws = self.model.sample(
            inputs, {name: array.repeat(DRAW_COUNT, axis=0) for name, array in values.items()}, rng
        )
        return inputs, values, {name: np.asarray(array, dtype=float).ravel() for name, array in draws.items()}

    def check_outcomes(self, rng: np.random.Generator) -> None:
        outcomes = self.model.get_validated_outcomes(self.trials)
        for name, values in (outcomes | self.model.inputs(self.trials)).items():
            assert_contract(
                np.shape(values) == (len(self.trials),), f"{name} needs one value for each trial."
            )
        draws = self.model.sample(self.inputs, self._sample_parameter_values(1, rng), rng)
        assert_contract(
            draws.keys() == outcomes.keys(), f"`sample` gives {list(draws)}, not {list(outcomes)}."
        )

    def check_sampling(self, rng: np.random.Generator) -> None:
        values = self._sample_parameter_values(3, rng)
        original_values = {name: value.copy() for name, value in values.items()}
        first, second = (self.model.sample(self.inputs, values, np.random.default_rng(1)) for _ in range(2))
        assert_contract(are_all_close(values, original_values), "`sample` mutates `parameters`.")
        assert_contract(are_all_close(first, second), "`sample` must draw only from the generator `rng`.")
        for name, draws in first.items():
            assert_contract(
                np.shape(draws) == (3, len(self._answered_indices)),
                f"{name} must have the parameters' shape.",
            )
            assert_contract(np.isfinite(draws).all(), f"`sample` gives values of {name} that are not finite.")

    def check_broadcasting(self, rng: np.random.Generator) -> None:
        data = self._simulate_data(rng)
        # As in the grid engine, each parameter varies along its own dimension, between its bounds.
        values = {}
        for k, (name, parameter) in enumerate(self.parameters.items()):
            trailing_dimensions = min(len(self.parameters) - k, MAX_GRID_DIMENSIONS)
            values[name] = np.reshape(compute_finite_bounds(parameter), (2, *[1] * trailing_dimensions))
        *broadcast_values, _ = np.broadcast_arrays(*values.values(), np.empty(len(self._answered_indices)))
        flat = {
            name: value.reshape(-1, value.shape[-1])
            for name, value in zip(values, broadcast_values, strict=True)
        }
        density = self.model.log_density(data, values)
        expected = self.model.log_density(data, flat)
        assert_contract((expected < np.inf).all(), "`log_density` is NaN or +inf at the parameters' bounds.")
        assert_contract(
            are_close(np.broadcast_to(density, broadcast_values[0].shape).reshape(expected.shape), expected),
            "`log_density` must broadcast its arguments against each other.",
        )
        values = dict(self._sample_parameter_values(3, rng))
        single_density = self.model.log_density(
            {name: rows[-1:] for name, rows in data.items()},
            {name: array[-1:, -1:] for name, array in values.items()},
        )
        assert_contract(
            are_close(single_density, self.model.log_density(data, values)[-1, -1]),
            "One trial's density depends on the rest of the batch.",
        )

    def check_factors(self, rng: np.random.Generator) -> None:
        data = self._simulate_data(rng)
        values = self._sample_parameter_values(5, rng)
        total = sum(self.model.factors(data, values), np.zeros(()))
        assert_contract(
            are_close(total, self.model.log_density(data, values)), "`factors` do not sum to `log_density`."
        )

    def check_density(self, rng: np.random.Generator) -> None:
        for _ in range(PARAMETER_SET_COUNT):
            inputs, values, draws = self._simulate_single_trial(rng)
            continuous = [name for name, x in draws.items() if (x != np.rint(x)).any()]
            if len(continuous) > 1:
                self._check_likelihood_ratio(inputs, values, draws, rng)
                continue
            discrete = [name for name in draws if name not in continuous]
            table = np.column_stack([np.zeros(DRAW_COUNT), *(draws[name] for name in discrete)])
            categories, category_indices, counts = np.unique(
                table, axis=0, return_inverse=True, return_counts=True
            )
            for k in np.flatnonzero(counts >= MIN_CATEGORY_DRAWS):
                data = {**inputs, **{name: categories[k, 1 + i, None] for i, name in enumerate(discrete)}}
                if continuous:
                    x = draws[continuous[0]][category_indices.ravel() == k]
                    observed, expected = self._compute_cumulative_bins(data, values, continuous[0], x)
                else:
                    observed = counts[k, None]
                    expected = np.exp(self.model.log_density(data, values)).ravel()
                _assert_frequencies_match(observed, expected, "`log_density`", values)

    def _compute_cumulative_bins(
        self, data: Arrays, values: Arrays, name: str, x: Array
    ) -> tuple[Array, Array]:
        """Return the cumulative count of `x` over quantile bins, and the density's integral over them."""
        edges = np.quantile(x, special.ndtr(np.linspace(-2.5, 2.5, 21)))
        nodes, weights = special.roots_sh_legendre(QUADRATURE_NODE_COUNT)
        points = edges[:-1, None] + np.diff(edges)[:, None] * nodes
        density = np.exp(self.model.log_density({**data, name: points}, values))
        return np.histogram(x, edges)[0].cumsum(), (density @ weights * np.diff(edges)).cumsum()

    def _check_likelihood_ratio(
        self, inputs: Arrays, values: Arrays, draws: Arrays, rng: np.random.Generator
    ) -> None:
        """Check E_p[q / (p + q)] = E_q[p / (p + q)], where quadrature would be multidimensional."""
        other_values = sample_typical_values(self.parameters, (1, 1), rng)
        other_draws = self.model.sample(
            inputs, {name: array.repeat(DRAW_COUNT, axis=0) for name, array in other_values.items()}, rng
        )
        ratios = []
        for outcomes, sampling_values, alternative_values in (
            (draws, values, other_values),
            (other_draws, other_values, values),
        ):
            data = {**inputs, **{name: np.ravel(x) for name, x in outcomes.items()}}
            ratios.append(
                special.expit(
                    self.model.log_density(data, alternative_values)
                    - self.model.log_density(data, sampling_values)
                )
            )
        error = np.sqrt((ratios[0].var() + ratios[1].var() + 1 / DRAW_COUNT) / DRAW_COUNT)
        assert_contract(
            abs(ratios[0].mean() - ratios[1].mean()) < MAX_Z_SCORE * error,
            "The likelihood ratios differ between `sample` and `log_density`.",
        )

    def check_survival(self, rng: np.random.Generator) -> None:
        for _ in range(PARAMETER_SET_COUNT):
            inputs, values, draws = self._simulate_single_trial(rng)
            for deadline in np.quantile(draws["rt"], [0.1, 0.5, 0.95]):
                expected = np.exp(self.model.log_survival(float(deadline), inputs, values)).ravel()
                _assert_frequencies_match(
                    np.array([(draws["rt"] > deadline).sum()]), expected, "`log_survival`", values
                )

    def check_distribution_function(self, rng: np.random.Generator) -> None:
        for _ in range(PARAMETER_SET_COUNT):
            inputs, values, draws = self._simulate_single_trial(rng)
            times = np.append(np.quantile(draws["rt"], [0.1, 0.5, 0.95]), np.inf)
            outcomes = {name: array[:1] for name, array in draws.items()}
            is_same_response = draws.get("response", 0) == outcomes.get("response", 0)
            counts = (is_same_response & (draws["rt"] <= times[:, None])).sum(axis=1)
            expected = np.exp(self.model.log_cdf({**inputs, **outcomes, "rt": times}, values)).ravel()
            _assert_frequencies_match(counts, expected, "`log_cdf`", values)


def _assert_frequencies_match(counts: Array, expected: Array, source: str, values: Arrays) -> None:
    observed = counts / DRAW_COUNT
    z_scores = np.abs(observed - expected) / np.sqrt(
        (observed * (1 - observed) + 4 / DRAW_COUNT) / DRAW_COUNT
    )
    worst_index = np.argmax(np.nan_to_num(z_scores, nan=np.inf))
    parameter_text = ", ".join(f"{name}={value.item():.3g}" for name, value in values.items())
    assert_contract(
        z_scores[worst_index] < MAX_Z_SCORE,
        f"At {parameter_text}, an event has the probability {expected[worst_index]:.4f} by {source} "
        f"and {observed[worst_index]:.4f} by `sample`.",
    )
