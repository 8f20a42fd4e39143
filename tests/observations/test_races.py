import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import trialwise as tw
from trialwise.observations.race.linear_ballistic import LinearBallistic
from trialwise.observations.race.lognormal_race import LogNormalRace
from trialwise.observations.race.racing_diffusion import RacingDiffusion

RACE_PRESETS = ["lba", "racing-diffusion", "lognormal-race"]
MIN_TIME, MAX_TIME = 1e-4, 1200.0
cdf, pdf = mpmath.ncdf, mpmath.npdf


def to_arrays(**values):
    return {name: np.asarray(value, dtype=float) for name, value in values.items()}


def compute_reference_ballistic(t, v, threshold, start_range, spread):
    """Density and survival by equations 1 and 2 of Brown and Heathcote (2008), given a positive speed."""
    near, far = ((distance - t * v) / (t * spread) for distance in (threshold, threshold + start_range))
    if start_range == 0:
        density, unfinished = threshold * pdf(near) / (t * t * spread), cdf(near)
    else:
        mass = cdf(-near) - cdf(-far)
        density = (v * mass + spread * (pdf(near) - pdf(far))) / start_range
        unfinished = t * spread / start_range * (far * cdf(far) - near * cdf(near) + pdf(far) - pdf(near))
    return density / cdf(v / spread), (unfinished - cdf(-v / spread)) / cdf(v / spread)


def compute_reference_wald(t, v, threshold, start_range):
    """The inverse Gaussian density and survival, and their antiderivatives in the distance."""
    root = mpmath.sqrt(t)
    v = v or mpmath.mpf("1e-40")
    if start_range == 0:
        z = (threshold - v * t) / root
        reflected = mpmath.exp(2 * v * threshold) * cdf(-(threshold + v * t) / root)
        return threshold * pdf(z) / t**1.5, cdf(z) - reflected

    def integrate(distance):
        z = (distance - v * t) / root
        reflected = mpmath.exp(2 * v * distance) * cdf(-(distance + v * t) / root)
        # The constant of integration keeps both ends in the same tail.
        mass = -cdf(-z) if threshold > v * t else cdf(z)
        return v * mass - pdf(z) / root, root * (z * cdf(z) + pdf(z)) - (cdf(z) + reflected) / (2 * v)

    ends = zip(integrate(threshold), integrate(threshold + start_range), strict=True)
    return [(far - near) / start_range for near, far in ends]


def compute_reference_lognormal(t, location, spread):
    z = (mpmath.log(t) - location) / spread
    return pdf(z) / (t * spread), cdf(-z)


def sample_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_accumulator(model, rng):
    """Return a response's parameter and the shared ones, from well beyond the default bounds."""
    if isinstance(model, LogNormalRace):
        return rng.uniform(-5, 5), {"spread": sample_log_uniform(rng, 0.03, 4)}
    rate = rng.choice([0, rng.choice([-1, 1]) * sample_log_uniform(rng, 1e-9, 1), *rng.uniform(-6, 14, 3)])
    start_range = rng.choice([0, sample_log_uniform(rng, 1e-12, 0.1), sample_log_uniform(rng, 0.01, 6)])
    shared = {"threshold": sample_log_uniform(rng, 0.02, 8), "start_range": start_range}
    return rate, shared | ({"spread": rng.uniform(0.5, 3)} if isinstance(model, LinearBallistic) else {})


REFERENCES = [
    (LinearBallistic(), compute_reference_ballistic),
    (RacingDiffusion(), compute_reference_wald),
    (LogNormalRace(), compute_reference_lognormal),
]


@pytest.mark.parametrize("case_count", [150, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("model", "compute_reference"), REFERENCES)
def test_accumulator_matches_closed_forms(model, compute_reference, case_count):
    rng = np.random.default_rng(case_count)
    for _ in range(case_count):
        time = rng.choice([MIN_TIME, MAX_TIME, *(sample_log_uniform(rng, MIN_TIME, MAX_TIME) for _ in "abc")])
        time = rng.choice([time, sample_log_uniform(rng, 0.05, 3)])
        value, shared = sample_accumulator(model, rng)
        with mpmath.workdps(300):
            reference = compute_reference(*map(mpmath.mpf, (time, value, *shared.values())))
            expected = [float(mpmath.log(probability)) for probability in reference]
        actual = model.compute_log_factor(time, np.array([True, False]), value, to_arrays(**shared))
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-7, err_msg=f"{time, value, shared}")


@pytest.mark.parametrize("rate", [-1.5, 0, 2.5])
def test_wald_antiderivatives_match_numerical_integration(rate):
    with mpmath.workdps(60):
        time, rate = mpmath.mpf(0.4), mpmath.mpf(rate)
        actual = list(map(float, compute_reference_wald(time, rate, 0.75, 0.5)))
    for index in range(2):
        integral = mpmath.quad(lambda b, k=index: compute_reference_wald(time, rate, b, 0)[k], [0.75, 1.25])
        assert actual[index] == pytest.approx(float(integral) / 0.5, rel=1e-10)


@pytest.fixture(scope="module")
def three_choice_trials():
    table = pd.DataFrame(
        {"rt": [0.5, 0.6, 0.7] * 3, "choice": list("abc") * 3, "stimulus": list("aaabbbccc")}
    )
    return tw.read(table)


@given(st.lists(st.floats(0.2, 6), min_size=3, max_size=3), st.floats(0, 3))
def test_matching_race_is_a_product_of_inverse_gaussians(three_choice_trials, rates, advantage):
    model, trials = RacingDiffusion(matching=True), three_choice_trials
    values = dict(zip(["rate_a", "rate_b", "rate_c"], rates, strict=True))
    values = to_arrays(**values, match_advantage=advantage, threshold=1.2, start_range=0, nondecision=0.2)
    assert values.keys() == model.parameters(trials, 0.5).keys()
    codes = np.arange(3)[:, None]
    trial_rates = np.array(rates)[:, None] + advantage * (codes == trials["stimulus"])
    times = stats.invgauss(1 / (1.2 * trial_rates), loc=0.2, scale=1.2**2)
    survivals = times.logsf(trials["rt"])
    expected = np.where(codes == trials["choice"], times.logpdf(trials["rt"]), survivals).sum(axis=0)
    inputs = model.inputs(trials)
    np.testing.assert_allclose(
        model.log_density(inputs | model.outcomes(trials), values), expected, atol=1e-8
    )
    np.testing.assert_allclose(model.log_survival(trials["rt"], inputs, values), survivals.sum(axis=0))


@pytest.mark.parametrize("rate", [-0.6, 0.0])
def test_wald_sampler_matches_the_survival_at_non_positive_rates(rate):
    model, values = RacingDiffusion(), to_arrays(threshold=0.7, start_range=0.5)
    draws = model.sample_finishing_times(np.array(rate), values, (100_000,), np.random.default_rng(0))
    times = np.array([0.2, 1, 10, 1e6])
    expected = np.exp(model.compute_log_factor(times, False, rate, values))
    np.testing.assert_allclose((draws[:, None] > times).mean(axis=0), expected, atol=0.007)


@pytest.mark.parametrize("preset", RACE_PRESETS)
def test_presets_favour_the_matching_response_among_three(three_choice_trials, preset):
    table = tw.simulate(preset, 40, 90, design=three_choice_trials, values={"match_advantage": 1.5}, seed=0)
    assert (table["choice"] == table["stimulus"]).mean() > 0.45


def simulate_typical_subject(preset, trial_count, seed):
    values = {
        "lba": {"rate_correct": 3, "rate_error": 1, "threshold": 0.4, "start_range": 0.9},
        "racing-diffusion": {"rate_correct": 2.8, "rate_error": 0.8, "threshold": 0.9},
        "lognormal-race": {"location_correct": -1.2, "location_error": -0.3, "spread": 0.7},
    }[preset] | {"nondecision": 0.25}
    return tw.simulate(preset, 1, trial_count, values=values, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("preset", RACE_PRESETS)
def test_presets_are_recognised_on_their_own_data(preset):
    totals = 0
    for seed in range(4):
        table = simulate_typical_subject(preset, 1500, seed)
        study = tw.fit(table, [*RACE_PRESETS, "stationary"], jobs=1, progress=False)
        totals = totals + study.evidence.set_index("model")["log_evidence"]
    assert totals.idxmax() == preset


@pytest.mark.slow
@pytest.mark.parametrize("preset", RACE_PRESETS)
def test_presets_are_calibrated(preset):
    validation = tw.validate(preset, 100, trials=100, seed=0, jobs=1, progress=False)
    assert validation.failures.empty
    assert validation.calibration["p_value"].min() > 1e-4, validation.calibration
    # A posterior equal to the prior would also have uniform ranks.
    assert validation.recovery.set_index("parameter")["correlation"]["nondecision"] > 0.6
