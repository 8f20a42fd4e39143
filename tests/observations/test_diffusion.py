import itertools
import math

import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special

from trialwise.data.read import read
from trialwise.errors import InputError
from trialwise.observations.diffusion.model import Diffusion

PLAIN = Diffusion()
FULL = Diffusion(variability=True)


def to_arrays(**values):
    return {name: np.asarray(value, dtype=float) for name, value in values.items()}


def compute_log_density(model, rt, response, **parameters):
    return model.log_density(to_arrays(rt=rt, response=response), to_arrays(**parameters))


def compute_reference_series(t, v, a, bias):
    """The log density at the lower bound, from the large-time series alone, at high precision."""
    u = t / a**2
    digits = 40 + int(bias**2 / (2 * u) / math.log(10))
    terms = 10 + int(math.sqrt(2 * digits * math.log(10) / (math.pi**2 * u)))
    with mpmath.workdps(digits):
        t, v, a, bias = map(mpmath.mpf, (t, v, a, bias))
        total = mpmath.fsum(
            k * mpmath.sinpi(k * bias) * mpmath.exp(-((k * mpmath.pi / a) ** 2) * t / 2)
            for k in range(1, terms)
        )
        return float(mpmath.log(mpmath.pi * total / a**2) - v * a * bias - v * v * t / 2)


@pytest.mark.parametrize("u", [1e-3, 8e-3, 0.05, 0.2, 0.4999, 0.5001, 1.0, 30.0, 1e4])
def test_density_matches_a_high_precision_series(u):
    for (v, a), bias in itertools.product([(2.5, 1.3), (-6.0, 0.25), (0.0, 5.0)], [0.03, 0.3, 0.5, 0.97]):
        t, values = u * a * a, {"drift": v, "threshold": a, "bias": bias, "nondecision": 0.0}
        expected = [compute_reference_series(t, v, a, bias), compute_reference_series(t, -v, a, 1 - bias)]
        np.testing.assert_allclose(
            compute_log_density(PLAIN, t, [0, 1], **values), expected, rtol=1e-11, atol=1e-11
        )


def test_density_is_zero_before_the_nondecision_time():
    values = {"drift": 1, "threshold": 1, "nondecision": 0.3}
    assert np.isneginf(compute_log_density(PLAIN, [0.1, 0.3], 1, **values)).all()
    assert PLAIN.log_survival(0.2, {}, to_arrays(**values)) == 0


def integrate_density(model, start, stop, response, values):
    """The density's integral, by Gauss-Legendre rules on geometrically spaced intervals."""
    edges = start + np.append(0, np.geomspace(1e-6, stop - start, 120))
    nodes, weights = special.roots_sh_legendre(12)
    widths = np.diff(edges)[:, None]
    density = np.exp(compute_log_density(model, edges[:-1, None] + widths * nodes, response, **values))
    return (density * widths * weights).sum()


@given(st.floats(-8, 8), st.floats(0.2, 6), st.floats(0.02, 0.98), st.floats(0.002, 3))
def test_mass_and_survival_match_the_integral(v, a, bias, u):
    values = {"drift": v, "threshold": a, "bias": bias, "nondecision": 0.25}
    upper = math.expm1(-2 * v * a * bias) / math.expm1(-2 * v * a) if abs(v) > 1e-9 else bias
    assert integrate_density(PLAIN, 0.25, 20 * a * a, 1, values) == pytest.approx(upper, abs=1e-7)
    deadline = 0.25 + u * a * a
    tail_mass = sum(
        integrate_density(PLAIN, deadline, deadline + 20 * a * a, response, values) for response in (0, 1)
    )
    survival = PLAIN.log_survival(deadline, {}, to_arrays(**values))
    if tail_mass > 1e-290:
        assert survival == pytest.approx(math.log(tail_mass), abs=1e-7)
    else:  # the reference underflows
        assert survival < -660


@pytest.mark.parametrize(("v", "a"), [(0.0, 1.0), (0.3, 0.3), (2.0, 1.5), (-8.0, 6.0)])
def test_sampler_has_the_closed_form_accuracy_and_mean(v, a):
    size = 400_000
    values = to_arrays(drift=np.full(size, v), threshold=a, nondecision=0.3)
    outcomes = PLAIN.sample({}, values, np.random.default_rng(0))
    accuracy = special.expit(v * a)
    assert (
        abs(outcomes["response"].mean() - accuracy) <= 4 * math.sqrt(accuracy * (1 - accuracy) / size) + 1e-12
    )
    mean = 0.3 + (a * math.tanh(v * a / 2) / (2 * v) if v else a * a / 4)
    assert abs(outcomes["rt"].mean() - mean) < 4 * outcomes["rt"].std() / math.sqrt(size)


def integrate_over_variability(rt, response, v, a, bias, tau, eta, bias_range, tau_range):
    """The plain density, averaged over all three sources by quadrature."""
    z, z_weights = special.roots_hermitenorm(60)
    x, x_weights = special.roots_sh_legendre(60)

    def compute_density(nondecision):
        values = {"drift": v + eta * z[:, None], "bias": bias + bias_range * (x - 0.5)}
        density = np.exp(
            compute_log_density(PLAIN, rt, response, threshold=a, nondecision=nondecision, **values)
        )
        return z_weights @ density @ x_weights / z_weights.sum()

    if not tau_range:
        return compute_density(tau)
    low, high = tau - tau_range / 2, min(tau + tau_range / 2, rt)
    return integrate.quad(compute_density, low, high, epsabs=0, epsrel=1e-8)[0] / tau_range


PARAMETER_SETS = [
    (2.0, 1.4, 0.5, 0.3, 1.0, 0.2, 0.15),
    (-1.0, 0.7, 0.4, 0.3, 2.0, 0.7, 0.3),
    (3.0, 2.5, 0.6, 0.3, 0.5, 0.3, 0.0),
    (1.0, 1.0, 0.5, 0.3, 0.0, 0.0, 0.2),
]
PARAMETER_NAMES = ("drift", "threshold", "bias", "nondecision", "drift_sd", "bias_range", "nondecision_range")


@pytest.mark.parametrize("parameter_set", PARAMETER_SETS)
def test_full_density_is_the_average_of_plain_ones(parameter_set):
    earliest = parameter_set[3] - parameter_set[6] / 2
    for time, response in itertools.product([0.01, 0.08, 0.3, 1.5], [0, 1]):
        actual = compute_log_density(
            FULL, earliest + time, response, **dict(zip(PARAMETER_NAMES, parameter_set, strict=True))
        )
        assert actual == pytest.approx(
            math.log(integrate_over_variability(earliest + time, response, *parameter_set)), abs=2e-5
        )


@pytest.mark.parametrize("parameter_set", PARAMETER_SETS)
def test_full_survival_matches_the_integral(parameter_set):
    values = dict(zip(PARAMETER_NAMES, parameter_set, strict=True))
    for deadline in (0.5, 2.0):
        tail_mass = sum(integrate_density(FULL, deadline, 200, response, values) for response in (0, 1))
        assert FULL.log_survival(deadline, {}, to_arrays(**values)) == pytest.approx(
            math.log(tail_mass), abs=2e-5
        )


@given(st.floats(-8, 8), st.floats(0.2, 6), st.floats(0.02, 0.98), st.floats(0.301, 600))
def test_zero_variability_equals_the_plain_model(v, a, bias, rt):
    values = {"drift": v, "threshold": a, "bias": bias, "nondecision": 0.3}
    full = compute_log_density(FULL, rt, [0, 1], drift_sd=0, bias_range=0, nondecision_range=0, **values)
    np.testing.assert_allclose(full, compute_log_density(PLAIN, rt, [0, 1], **values), rtol=1e-9, atol=1e-9)


def test_choice_coding_without_bias_is_accuracy_coding():
    table = pd.DataFrame({"rt": [0.5, 0.6, 0.7, 0.9], "choice": list("llrr"), "stimulus": list("lrlr")})
    trials = read(table, choice="choice", upper="r", stimulus="stimulus")
    values = to_arrays(drift=1.5, threshold=1.2, nondecision=0.3)
    choice, accuracy = Diffusion("choice"), Diffusion("accuracy")
    np.testing.assert_allclose(
        choice.log_density(choice.inputs(trials) | choice.outcomes(trials), values | to_arrays(bias=0.5)),
        accuracy.log_density(accuracy.outcomes(trials), values),
    )


def test_three_responses_raise_input_error():
    trials = read(pd.DataFrame({"rt": [0.5, 0.6, 0.7] * 9, "choice": list("abc") * 9}), choice="choice")
    with pytest.raises(InputError, match="needs two responses"):
        PLAIN.parameters(trials, 0.5)
