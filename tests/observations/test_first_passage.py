"""Collapsing bounds, DMC and the shrinking spotlight, against solutions that do not use their solver."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import trialwise as tw
from trialwise.conformance import check, example_trials
from trialwise.observations.diffusion.collapse import LinearCollapse
from trialwise.observations.diffusion.dmc import Pulse
from trialwise.observations.diffusion.first_passage.lattice import get_lattice
from trialwise.observations.diffusion.first_passage.process import Process

FOKKER_PLANCK = runpy.run_path(str(Path(__file__).parents[1] / "reference" / "fokker_planck.py"))
MODELS = {
    "linear": tw.Diffusion(collapse="linear"),
    "exponential": tw.Diffusion(collapse="exponential"),
    "dmc": tw.ConflictDiffusion(),
    "spotlight": tw.ShrinkingSpotlight(),
}
TYPICAL_VALUES = {
    "linear": {"threshold": 2.4, "drift": 1.0, "collapse_rate": 0.5},
    "exponential": {"threshold": 3.0, "drift": 0.8, "collapse_rate": 1.5},
    "dmc": {"threshold": 1.2, "drift": 4.0, "amplitude": 0.15, "decay": 0.06},
    "spotlight": {"threshold": 1.2, "strength": 3.3, "width": 1.2, "rate": 10.0},
}
BOTH_RESPONSES = np.array([[0.0], [1.0]])
for_each_model = pytest.mark.parametrize("name", MODELS)


def compute_log_density(name, values, rt, response=BOTH_RESPONSES, congruency=-1.0):
    data = {"rt": np.asarray(rt), "response": response, "congruency": np.asarray(congruency)}
    return MODELS[name].log_density(data, {"nondecision": 0.0} | values)


def sample_prior_values(name, rng, shape=None):
    """Draw from the central 99% of each default prior under choice coding, with extra mass at its ends."""
    parameters = MODELS[name].parameters(example_trials(), 0.55)
    values = {
        key: parameter.constant_prior.quantile(0.005 + 0.99 * rng.beta(0.5, 0.5, shape))
        for key, parameter in parameters.items()
    }
    return values | {"nondecision": 0.0, "nondecision_range": 0.0}


def test_densities_match_the_reference_table(reference_directory):
    cases = pd.read_csv(reference_directory / "first_passage.csv").groupby("case")
    assert len(cases) == 6
    for label, rows in cases:
        name = label.split()[0].rstrip(":")
        values = TYPICAL_VALUES.get(name, {"threshold": 2.0, "drift": 1.0, "collapse_rate": 0.0})
        actual = compute_log_density(
            name if name in MODELS else "exponential",
            values,
            rows["decision_time"],
            np.asarray(rows["response"] == "upper", dtype=float),
            -1.0 if "incongruent" in label else 1.0,
        )
        np.testing.assert_allclose(actual, rows["log_density"], atol=1e-4, rtol=0, err_msg=label)


@for_each_model
@pytest.mark.parametrize(
    ("seeds", "step_count"),
    [(range(2), 600), pytest.param(range(2, 22), 2400, marks=pytest.mark.slow)],
    ids=str,
)
def test_densities_match_the_fokker_planck_equation_over_the_prior(name, seeds, step_count):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        values = sample_prior_values(name, rng)
        congruency = rng.choice([-1.0, 1.0 if name == "dmc" else 0.0])
        process = FOKKER_PLANCK["describe_process"](name, values, congruency)
        end_time = FOKKER_PLANCK["find_end_time"](*process)
        times, expected = FOKKER_PLANCK["solve_densities"](*process, values["bias"], end_time, step_count)
        # Further into the tails, the error of the finite differences exceeds the tolerance.
        is_resolved = expected * times > 1e-5
        assert is_resolved.sum() > 50
        actual = compute_log_density(name, values, times, congruency=congruency)
        assert np.abs(actual[is_resolved] - np.log(expected[is_resolved])).max() < 1e-3, values


@pytest.mark.parametrize("name", ["dmc", "spotlight", "exponential"])
def test_analytic_tail_matches_the_fokker_planck_equation(name):
    values = TYPICAL_VALUES[name] | {"threshold": 0.5, "bias": 0.4, "decay": 0.3, "rate": 3.0}
    process = FOKKER_PLANCK["describe_process"](name, values, -1.0)
    times, expected = FOKKER_PLANCK["solve_densities"](
        *process, 0.4, 0.5 if name == "exponential" else 0.9, 1200
    )
    errors = compute_log_density(name, values, times[-40:]) - np.log(expected[:, -40:])
    assert expected[:, -1].max() < 1e-5
    assert np.abs(errors).max() < 1e-3


def test_a_wide_spotlight_of_a_slow_task_is_resolved():
    values = {"strength": 1.2, "threshold": 3.4, "width": 12.0, "rate": 10.0}
    process = FOKKER_PLANCK["describe_process"]("spotlight", values, -1.0)
    times, expected = FOKKER_PLANCK["solve_densities"](*process, 0.5, 2.0, 1500, 300)
    is_late = times > 0.5
    np.testing.assert_allclose(
        compute_log_density("spotlight", values, times[is_late]),
        np.log(expected[:, is_late]),
        atol=3e-4,
        rtol=0,
    )


class SolvedLinearCollapse(LinearCollapse):
    is_linear = False


@pytest.mark.parametrize("threshold", [0.4, 1.5, 5.0])
def test_solver_reproduces_the_closed_form_of_linear_bounds(threshold):
    parameters = {"threshold": threshold, "nondecision": 0.0, "bias": 0.3}
    times = special.expit(np.linspace(-8, 6, 50))
    solved, exact = (
        Process(geometry_type, parameters, np.array(1.0), np.array(0.7)).log_density(times, BOTH_RESPONSES)
        for geometry_type in (SolvedLinearCollapse, LinearCollapse)
    )
    assert not np.array_equal(solved, exact)
    np.testing.assert_allclose(solved, exact, atol=2e-5, rtol=0)


@for_each_model
def test_constant_bounds_and_drift_give_the_wiener_series(name):
    values = sample_prior_values(name, np.random.default_rng(0), (12, 1, 1))
    values |= {"collapse_rate": 0.0, "drift": values.get("drift", values.get("strength"))}
    times = np.geomspace(1e-4, 1200, 60)
    expected = tw.Diffusion().log_density({"rt": times, "response": BOTH_RESPONSES}, values)
    actual = compute_log_density(name, values, times, congruency=0.0 if name == "dmc" else 1.0)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-5)


@for_each_model
@pytest.mark.parametrize("nondecision_range", [0.0, 1e-12, 0.1])
def test_densities_are_finite_from_a_tenth_of_a_millisecond_to_twenty_minutes(name, nondecision_range):
    values = sample_prior_values(name, np.random.default_rng(1), (3, 1, 1))
    values |= {"nondecision_range": nondecision_range, "bias": 0.5}
    times = np.geomspace(1e-4, 1200, 80)
    log_density = compute_log_density(name, values, times)
    has_met = (name == "linear") & ((times - nondecision_range / 2) * values.get("collapse_rate", 0) >= 1)
    np.testing.assert_array_equal(np.isfinite(log_density), np.broadcast_to(~has_met, log_density.shape))
    assert (log_density < 10).all()


@for_each_model
@pytest.mark.parametrize(("nondecision", "width"), [(0.3, 0.15), (0.05, 0.4), (0.3, 1e-4)])
def test_nondecision_range_averages_the_density(name, nondecision, width):
    values = TYPICAL_VALUES[name]
    shortest, longest = max(nondecision - width / 2, 0), nondecision + width / 2
    times = shortest + np.geomspace(0.002, 1.7, 25)
    nodes, weights = special.roots_sh_legendre(400)
    spans = np.minimum(times, longest) - shortest
    shifted = compute_log_density(name, values, (times - shortest - spans * nodes[:, None])[:, None])
    expected = special.logsumexp(shifted, axis=0, b=weights[:, None, None] * spans / (longest - shortest))
    actual = compute_log_density(
        name, values | {"nondecision": nondecision, "nondecision_range": width}, times
    )
    np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-5)


@for_each_model
@pytest.mark.parametrize("width", [0.0, 0.2])
def test_distribution_and_survival_functions_integrate_the_density(name, width):
    values = TYPICAL_VALUES[name] | {"nondecision": 0.3, "nondecision_range": width}
    times = np.linspace(0.0005, 5, 10_000)
    density = np.exp(compute_log_density(name, values, times))
    below = integrate.cumulative_simpson(density, x=times, initial=0)
    above = integrate.cumulative_simpson(density.sum(axis=0)[::-1], x=-times[::-1], initial=0)[::-1]
    selection = [100, 700, 800, 1200, 2000, 3000]
    data = {"rt": times[selection], "response": BOTH_RESPONSES, "congruency": np.array(-1.0)}
    model = MODELS[name]
    np.testing.assert_allclose(np.exp(model.log_cdf(data, values)), below[:, selection], rtol=3e-5, atol=1e-9)
    np.testing.assert_allclose(
        np.exp(model.log_survival(data["rt"], data, values)), above[selection], rtol=3e-5
    )
    assert np.exp(model.log_cdf(data | {"rt": np.inf}, values)).sum() == pytest.approx(1, abs=3e-5)


def test_drift_variability_averages_the_density():
    values, times = TYPICAL_VALUES["exponential"] | {"bias": 0.35}, np.linspace(0.05, 1.2, 12)
    scores, weights = special.roots_hermitenorm(60)
    drifts = (values["drift"] + 1.3 * scores)[:, None, None]
    densities = np.exp(compute_log_density("exponential", values | {"drift": drifts}, times))
    actual = compute_log_density("exponential", values | {"drift_sd": 1.3}, times)
    np.testing.assert_allclose(actual, np.log(np.average(densities, axis=0, weights=weights)), atol=1e-5)


@for_each_model
def test_sampler_has_no_time_step_bias(name):
    values = TYPICAL_VALUES[name] | {"nondecision": 0.0, "bias": 0.4}
    process = FOKKER_PLANCK["describe_process"](name, values, -1.0)
    times, densities = FOKKER_PLANCK["solve_densities"](
        *process, 0.4, FOKKER_PLANCK["find_end_time"](*process)
    )
    lower, upper = integrate.cumulative_simpson(densities, x=times, initial=0)
    draws = MODELS[name].sample(
        {"congruency": np.full(300_000, -1.0)},
        values | {"nondecision": np.zeros(300_000)},
        np.random.default_rng(0),
    )
    # The probability integral transform, with the lower bound's times first, is uniform.
    levels = np.where(
        draws["response"],
        1 - upper[-1] + np.interp(draws["rt"], times, upper),
        np.interp(draws["rt"], times, lower),
    )
    assert stats.kstest(levels, "uniform").pvalue > 1e-4


@given(
    st.floats(0.6, 2.5),
    st.floats(0.0, 0.3),
    st.floats(0.03, 0.2),
    st.floats(0.05, 1.0),
    st.sampled_from([0.0, 0.1]),
)
def test_densities_follow_the_unit_of_time(threshold, amplitude, decay, time, width):
    values = {
        "threshold": threshold,
        "amplitude": amplitude,
        "decay": decay,
        "drift": 3.0,
        "nondecision_range": width,
    }
    slower = {"threshold": 3 * threshold, "amplitude": 3 * amplitude, "decay": 9 * decay, "drift": 1.0}
    np.testing.assert_allclose(
        compute_log_density("dmc", slower | {"nondecision_range": 9 * width}, 9 * time) + np.log(9),
        compute_log_density("dmc", values, time),
        atol=1e-8,
    )


@pytest.mark.parametrize("name", ["dmc", "spotlight"])
def test_choice_coding_mirrors_accuracy_coding(name):
    values, times = TYPICAL_VALUES[name] | {"nondecision": 0.0}, np.linspace(0.05, 0.8, 9)
    data = {"rt": times, "response": 1 - BOTH_RESPONSES, "congruency": np.array(-1.0), "sign": np.array(-1.0)}
    np.testing.assert_allclose(
        MODELS[name].log_density(data, values | {"bias": 0.6}),
        compute_log_density(name, values | {"bias": 0.4}, times),
    )


@pytest.mark.parametrize("width", [0.0, 0.1])
def test_likelihood_is_smooth_and_solves_are_shared_among_trials(width):
    thresholds = np.linspace(1.0, 1.4, 20_001)
    values = TYPICAL_VALUES["dmc"] | {"nondecision": 0.1, "nondecision_range": width}
    compute_log_density("dmc", values | {"threshold": thresholds[::1000]}, 0.3)
    solved_count = np.count_nonzero(get_lattice(Pulse).arrays.rows)
    log_density = compute_log_density("dmc", values | {"threshold": thresholds}, 0.3)
    assert np.count_nonzero(get_lattice(Pulse).arrays.rows) == solved_count
    slopes = np.diff(log_density) / np.diff(thresholds)
    assert np.abs(np.diff(slopes)).max() < 1e-3


def test_results_do_not_depend_on_earlier_solves():
    values = TYPICAL_VALUES["dmc"] | {"bias": 0.45}
    results = []
    for congruencies in ([1.0, -1.0], [-1.0, 1.0]):
        get_lattice.cache_clear()
        results.append(
            {key: compute_log_density("dmc", values, 0.2, np.array(1.0), key) for key in congruencies}
        )
    assert results[0] == results[1]


@pytest.mark.parametrize("model", [tw.Diffusion(collapse="linear", variability=True), tw.ConflictDiffusion()])
def test_accuracy_coding_conforms(model):
    table = pd.DataFrame({"rt": [0.5, 0.6, 0.7] * 4, "correct": [0, 1, 1] * 4, "congruent": [1, 0, None] * 4})
    assert "survival" in check(model, tw.read(table, congruent="congruent"))


def test_undefined_parameters_give_no_draw():
    values = TYPICAL_VALUES["dmc"] | {"nondecision": 0.3, "drift": np.array([np.nan, 2.0])}
    draws = MODELS["dmc"].sample({"congruency": np.ones(2)}, values, np.random.default_rng(0))
    assert np.isnan(draws["rt"]).tolist() == np.isnan(draws["response"]).tolist() == [True, False]


@pytest.mark.parametrize("name", ["dmc", "spotlight"])
def test_missing_columns_are_named(name):
    table = pd.DataFrame({"rt": [0.5, 0.6, 0.7] * 4, "choice": [1, 1, 0] * 4, "flankers": [1, 0] * 6})
    with pytest.raises(tw.InputError, match=r"which trials are congruent.*`congruent`"):
        tw.fit(tw.read(table, choice="choice"), tw.Model(MODELS[name]))
    with pytest.raises(tw.InputError, match=r"correct response.*`stimulus`"):
        tw.fit(tw.read(table, choice="choice", congruent="flankers"), tw.Model(MODELS[name]))


def test_unknown_collapse_is_refused():
    with pytest.raises(tw.InputError, match="`collapse` must be"):
        tw.Diffusion(collapse="hyperbolic")


def test_a_response_after_the_bounds_meet_is_a_lapse_or_is_named(tmp_path):
    values = TYPICAL_VALUES["linear"] | {"nondecision": 0.3}
    table = tw.simulate("collapsing", 1, 60, values=values | {"lapse": 0}, seed=0)[["rt", "correct"]]
    table.loc[10, ["rt", "correct"]] = 2.5, 1
    table.to_csv(tmp_path / "trials.csv", index=False)
    model = tw.Model(MODELS["linear"], lapse=0.02, **values)
    (fit,) = tw.fit(tmp_path / "trials.csv", model, jobs=1, progress=False)
    assert fit.bound.likelihood.compute_lapse_probability(
        fit.bound.evaluate_parameters(fit.latents), fit.latents.statics
    )[0, 10] == pytest.approx(1)
    for threshold in (2.4, tw.Normal(2, 1), tw.RandomWalk()):
        with pytest.raises(tw.FitError, match=r"line 12 .* 2\.5 s .* bounds have met"):
            tw.fit(
                tmp_path / "trials.csv", model.replace(lapse=0, threshold=threshold), jobs=1, progress=False
            )


PRESET_VALUES = {"collapsing": {"threshold": 2.4, "drift": 1.0, "collapse_rate": 0.8}} | {
    "dmc": TYPICAL_VALUES["dmc"] | {"amplitude": 0.2, "decay": 0.04},
    "spotlight": TYPICAL_VALUES["spotlight"] | {"width": 1.6},
}


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESET_VALUES)
def test_presets_are_recognised_on_their_own_data(preset):
    table = tw.simulate(
        preset, 2, 1500, design="conflict", values=PRESET_VALUES[preset] | {"nondecision": 0.3}
    )
    trials = tw.read(table, congruent="congruent")
    evidence = tw.fit(trials, [*PRESET_VALUES, "stationary"], jobs=1, progress=False).evidence
    totals = evidence.groupby("model")["log_evidence"].sum()
    assert totals[preset] > totals.drop(preset).max() + 3


@pytest.mark.slow
@pytest.mark.parametrize("preset", PRESET_VALUES)
def test_presets_are_calibrated(preset):
    validation = tw.validate(preset, 60, trials=120, jobs=1, progress=False)
    assert validation.failures.empty
    assert validation.calibration["p_value"].min() > 1e-4
    # A posterior equal to the prior would also have uniform ranks.
    assert validation.recovery.set_index("parameter").loc["threshold", "correlation"] > 0.7


def test_a_missing_congruency_argument_suggests_the_column():
    table = pd.DataFrame({"rt": [0.4, 0.5], "correct": [1, 0], "Cond": ["incongruent", "congruent"]})
    with pytest.raises(tw.InputError, match="as in `congruent='Cond'`"):
        tw.fit(table, "dmc", jobs=1, progress=False)
