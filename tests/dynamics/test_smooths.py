"""`s(column)` for one subject: its basis, its prior, and inference against a closed form."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import Polynomial
from scipy import special, stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.predictors.smooth_basis import DEFAULT_BASIS_SIZE, SmoothBasis
from trialwise.models.binding import bind_model

TRIAL_COUNT = 120


def make_frame(labels="abc", seed=0, amplitude=0.0):
    rng = np.random.default_rng(seed)
    time = np.linspace(0, 1, TRIAL_COUNT)
    kind = np.array(list(labels))[rng.integers(3, size=TRIAL_COUNT)]
    outcome = amplitude * np.exp(-time / 0.15) + rng.standard_normal(TRIAL_COUNT)
    return pd.DataFrame({"t": time, "kind": kind, "half": (time > 0.5) * 1, "y": outcome})


def build_model(formula, **priors):
    return tw.Model(tw.Gaussian("y"), mean=tw.Regression(formula, priors=priors), sd=1.0)


def compute_prior_covariance(formula, frame):
    """Return the prior covariance of the mean between trials, with the roughness at its median."""
    bound = bind_model(build_model(formula), tw.read(frame))
    scores = np.vstack([np.zeros(len(bound.priors)), 0.01 * np.eye(len(bound.priors))])
    values = bound.evaluate_parameters(Latents(bound.compute_statics(scores)))["mean"]
    slopes = (values[1:] - values[0]) / 0.01
    return slopes.T @ slopes


def test_the_penalty_is_a_multiple_of_the_identity():
    nodes, weights = np.polynomial.legendre.leggauss(40)
    basis = SmoothBasis(-1, 1, 8).evaluate(nodes)
    curvatures = np.array([Polynomial.fit(nodes, column, 8).deriv(2)(nodes) for column in basis.T])
    penalty = (curvatures * weights * (1 - nodes**2) ** 2) @ curvatures.T
    assert penalty / penalty[1, 1] == pytest.approx(np.diag([0] + [1] * 7), abs=1e-8)
    assert weights @ basis == pytest.approx(0, abs=1e-12)
    assert weights / 2 @ np.square(basis[:, 1:]).sum(axis=1) == pytest.approx(1, abs=0.01)


def test_the_default_basis_spans_a_steep_practice_curve():
    time = np.linspace(0, 1, 1000)
    matrix = np.column_stack([np.ones(1000), SmoothBasis(0, 1, DEFAULT_BASIS_SIZE).evaluate(time)])
    curve = np.exp(-time / 0.03)
    assert np.abs(curve - matrix @ np.linalg.lstsq(matrix, curve)[0]).max() < 0.01


@given(st.floats(-1e3, 1e3), st.floats(0.01, 1e3), st.sampled_from([-1, 1]))
def test_the_basis_does_not_depend_on_the_unit(origin, unit, sign):
    time = np.linspace(0, 1, 20)
    values = origin + sign * unit * time
    basis = SmoothBasis(values.min(), values.max(), 6).evaluate(values)
    expected = SmoothBasis(0, 1, 6).evaluate(time)
    assert basis @ basis.T == pytest.approx(expected @ expected.T, abs=1e-6)


def test_only_the_linear_column_is_extrapolated():
    basis = SmoothBasis(0, 1, 6).evaluate(np.array([1.0, 3.0]))
    assert basis[1] - basis[0] == pytest.approx([2, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("formula", ["s(t, k=4) * kind", "kind + kind:s(t, k=4)"])
def test_the_prior_is_exchangeable_over_levels(formula):
    expected = compute_prior_covariance(formula, make_frame("abc"))
    assert compute_prior_covariance(formula, make_frame("cab")) == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_each_level_has_a_curve_on_its_own_part_of_the_range():
    frame = make_frame().assign(third=np.arange(TRIAL_COUNT) * 3 // TRIAL_COUNT)
    bound = bind_model(build_model("s(t) * C(third)"), tw.read(frame))
    assert len(bound.priors) == 3 * (DEFAULT_BASIS_SIZE + 1) + 1


def test_few_distinct_values_reduce_the_basis():
    bound = bind_model(build_model("s(t)"), tw.read(make_frame().assign(t=np.arange(TRIAL_COUNT) // 30)))
    assert list(bound.priors) == [
        "mean.Intercept",
        *(f"mean.s(t)[{k}]" for k in (1, 2, 3)),
        "mean.s(t).roughness",
    ]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("s(kind)", "one numeric column"),
        ("s(half)", "at least 3 distinct values"),
        ("s(t, k=99)", "k must be an integer from 2 to 30"),
        ("s(t):s(trial)", "multiplies two smooths"),
        ("s(t) + t", "rank-deficient"),
        ("s(t, k=20) * kind", "63 coefficients"),
    ],
)
def test_an_invalid_smooth_is_refused(formula, message):
    with pytest.raises(tw.InputError, match=message):
        bind_model(build_model(formula), tw.read(make_frame()))


@pytest.mark.parametrize(("seed", "amplitude"), [(1, 0.0), (2, 2.0), (3, 5.0)])
def test_evidence_and_curve_match_the_closed_form(seed, amplitude):
    frame = make_frame(seed=seed, amplitude=amplitude)
    model = build_model("s(t)", Intercept=tw.Normal(0, 2), **{"s(t)[1]": tw.Normal(0, 3)})
    study = tw.fit(frame, model, accuracy=0.05, jobs=1, progress=False)

    basis = SmoothBasis(0, 1, DEFAULT_BASIS_SIZE).evaluate(frame["t"].to_numpy())
    roughness_prior = bind_model(model, tw.read(frame)).priors["mean.s(t).roughness"]
    log_likelihoods, curves = [], []
    for roughness in roughness_prior.quantile((np.arange(200) + 0.5) / 200):
        signal = 4 + 9 * np.outer(basis[:, 0], basis[:, 0]) + roughness**2 * basis[:, 1:] @ basis[:, 1:].T
        covariance = signal + np.eye(TRIAL_COUNT)
        log_likelihoods.append(stats.multivariate_normal(cov=covariance).logpdf(frame["y"]))
        curves.append(signal @ np.linalg.solve(covariance, frame["y"]))

    (evidence,) = study.evidence.itertuples()
    assert evidence.error < 0.1
    assert evidence.log_evidence == pytest.approx(special.logsumexp(log_likelihoods) - np.log(200), abs=0.3)
    curve = study.trajectories.query("parameter == 'mean'")
    assert np.abs((curve["mean"] - special.softmax(log_likelihoods) @ curves) / curve["sd"]).max() < 0.3
