"""Features, layers and the sampling order, compared with their definitions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from trialwise.engines.neural import features, layers, mixtures, path_sampling


@given(st.integers(1, 700))
def test_every_trial_is_drawn_once_and_between_its_nearest_drawn_neighbours(trial_count):
    is_drawn = np.zeros(trial_count, dtype=bool)
    for spans in path_sampling._iterate_bisection_levels(trial_count):
        for index, left, right in zip(*spans, strict=True):
            assert not is_drawn[index]
            before, after = np.flatnonzero(is_drawn[:index]), index + np.flatnonzero(is_drawn[index:])
            assert left == (before[-1] if len(before) else index)
            assert right == (after[0] if len(after) else index)
        is_drawn[spans.trial_indices] = True
    assert is_drawn.all()


def test_lower_envelope_is_minimum_of_earlier_times_plus_slope():
    times = np.random.default_rng(0).lognormal(size=60)
    times[[0, 7]] = np.nan
    envelopes = features._compute_lower_envelopes(times, np.arange(60) == 0, np.array([0.01]))[:, 0]
    expected = [np.nanmin(times[:t] + 0.01 * (t - np.arange(t))) for t in range(2, 60)]
    assert np.isnan(envelopes[:2]).all()
    np.testing.assert_allclose(envelopes[2:], expected, rtol=1e-6)


def test_component_and_logistic_draws_match_their_distributions():
    rng = np.random.default_rng(0)
    logits = np.array([0.0, 1.0, -60.0, -1.0], np.float32)
    counts = np.bincount(
        mixtures.draw_component_indices(np.repeat(logits[:, None], 20_000, axis=1), rng), minlength=4
    )
    assert counts[2] == 0
    np.testing.assert_allclose(counts / 20_000, special.softmax(logits), atol=4 * 0.5 / 20_000**0.5)
    assert stats.kstest(mixtures.draw_standard_logistic(20_000, rng), "logistic").pvalue > 0.001


def test_recurrence_and_gradient_agree_between_numba_and_jax():
    jax = pytest.importorskip("jax", reason="the neural extra is not installed")
    from trialwise.engines.neural import objective

    retention, increments, weights = np.random.default_rng(0).random((3, 6, 2), np.float32)
    np.testing.assert_allclose(
        objective.compute_differentiable_recurrence(retention, increments),
        layers.compute_linear_recurrence(retention, increments),
        rtol=1e-5,
    )
    parallel = jax.jit(objective.scan_in_parallel, static_argnums=2)
    np.testing.assert_allclose(
        parallel(retention, increments, False),
        layers.compute_linear_recurrence(retention, increments),
        rtol=1e-5,
    )
    np.testing.assert_allclose(
        parallel(retention, increments, True),
        layers.compute_linear_recurrence(retention[::-1], increments[::-1])[::-1],
        rtol=1e-5,
    )
    custom_gradient = jax.jit(
        jax.grad(lambda k, a: (weights * objective.compute_differentiable_recurrence(k, a)).sum(), (0, 1))
    )(retention, increments)
    automatic_gradient = jax.jit(jax.grad(lambda k, a: (weights * parallel(k, a, False)).sum(), (0, 1)))(
        retention, increments
    )
    np.testing.assert_allclose(custom_gradient, automatic_gradient, rtol=1e-5)
