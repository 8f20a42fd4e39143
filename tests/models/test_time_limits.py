"""Go/no-go trials, deadlines for each trial and truncated times, in the likelihood and in simulation."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import convert_to_design
from trialwise.models.recording import annotate_recording
from trialwise.models.simulation import simulate_from_prior
from trialwise.validation.datasets import SimulationConfig, simulate_dataset

TIME_SCALE = 0.5
SERIAL = {"jobs": 1, "progress": False}


@dataclass(frozen=True)
class DensityOnly(tw.Diffusion):
    log_survival = tw.ObservationModel.log_survival
    log_cdf = tw.ObservationModel.log_cdf


@dataclass(frozen=True)
class ScalarSurvival(tw.ShiftedLogNormal):
    accepts_deadline_arrays = False

    def log_survival(self, deadline, data, parameters):
        return super().log_survival(math.fabs(deadline), data, parameters)


DIFFUSION = {"drift": 1.2, "threshold": 1.3, "bias": 0.6, "nondecision": 0.2}
LOGNORMAL = {"location": -1.2, "spread": 0.6, "nondecision": 0.2}
RATES = {"rate_go": 1.5, "rate_nogo": 0.8, "match_advantage": 1.0, "threshold": 0.8, "nondecision": 0.2}
VARIABILITY = {"drift_sd": 1.0, "bias_range": 0.2, "nondecision_range": 0.15}
MODELS = {
    "diffusion": tw.Model(tw.Diffusion(), **DIFFUSION),
    "accuracy": tw.Model(tw.Diffusion("accuracy"), drift=1.2, threshold=1.3, nondecision=0.2),
    "variability": tw.Model(tw.Diffusion(variability=True), **DIFFUSION, **VARIABILITY),
    "collapsing": tw.Model(
        tw.Diffusion(collapse="linear"), **DIFFUSION, collapse_rate=0.9, nondecision_range=0.15
    ),
    "density only": tw.Model(DensityOnly(), **DIFFUSION),
    "lba": tw.preset("lba").replace(**RATES, start_range=0.5),
    "negative rate": tw.preset("racing-diffusion").replace(**RATES | {"rate_nogo": -1.2}),
    "lognormal race": tw.Model(
        tw.LogNormalRace(), location_go=-1, location_nogo=-0.7, spread=0.3, nondecision=0.2
    ),
    "dmc": tw.Model(
        tw.ConflictDiffusion(),
        drift=1.2,
        threshold=1.3,
        amplitude=0.1,
        decay=0.04,
        bias=0.55,
        nondecision=0.2,
        nondecision_range=0.1,
    ),
    "scalar survival": tw.Model(ScalarSurvival(), **LOGNORMAL),
    "gaussian": tw.Model(tw.Gaussian("rt"), mean=0.55, sd=0.1),
}
LIMITS = {
    "deadlines": {"deadline": "limit"},
    "truncated": {"truncate": (0.35, 0.8)},
    "truncated deadlines": {"truncate": (0.35, 0.8), "deadline": "limit"},
    "go/no-go": {"go_nogo": True, "deadline": "limit"},
    "truncated go/no-go": {"go_nogo": True, "deadline": "limit", "truncate": (0.35, 0.8)},
}
CONDITIONS = pd.DataFrame(
    {"stimulus": ["go", "nogo"], "limit": [0.7, 1.1], "choice": "go", "rt": 0.5, "c": [0, 1]}
)


def read_trials(table, options):
    return tw.read(table, congruent="c", **(options if options.get("go_nogo") else options | {"upper": "go"}))


def enumerate_outcomes(options, response_labels):
    """Return every possible outcome of each condition, with its quadrature weight."""
    low, high = options.get("truncate", (0, np.inf))
    nodes, weights = special.roots_sh_legendre(200)
    tables = []
    for condition in CONDITIONS.to_dict("records"):
        deadline = condition["limit"] if "deadline" in options else np.inf
        width = min(high, deadline) - low
        for label in response_labels:
            columns = {"rt": low + width * nodes, "choice": label, "weight": width * weights}
            tables.append(pd.DataFrame(condition | columns))
        if options.get("go_nogo") or deadline < high:
            tables.append(pd.DataFrame([condition | {"rt": np.nan, "choice": None, "weight": 1.0}]))
    return pd.concat(tables, ignore_index=True)


@pytest.mark.parametrize("options", LIMITS.values(), ids=LIMITS)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_likelihood_is_normalised_and_matches_simulation(model, options):
    model = model.replace(lapse=0.2)
    has_two_responses = isinstance(model.observation, tw.ChoiceModel) and not options.get("go_nogo")
    table = enumerate_outcomes(options, ["go", "nogo"] if has_two_responses else ["go"])
    bound = bind_model(model, read_trials(table, options), TIME_SCALE)
    table["mass"] = table["weight"] * np.exp(bound.log_likelihood(bound.compute_statics(np.zeros((1, 0))))[0])
    np.testing.assert_allclose(table.groupby("stimulus")["mass"].sum(), 1, atol=2e-5)

    design = bind_model(model, read_trials(CONDITIONS, options), TIME_SCALE)
    times = simulate_from_prior(design, np.random.default_rng(0), 8_000).outcomes["rt"]
    for index, (_, rows) in enumerate(table.groupby("stimulus")):
        for statistic in (np.isnan, np.nan_to_num):
            draws = statistic(times[:, index])
            expected = rows["mass"] @ statistic(rows["rt"].to_numpy())
            assert draws.mean() == pytest.approx(expected, abs=5 * stats.sem(draws) + 1e-9)


def compute_truncated_mixture(rt, location, lapse, low, high):
    """The truncated density of a log-normal time and a lapse, and the lapse's share of it."""
    model, lapses = stats.lognorm(0.6, 0.2, np.exp(location)), stats.lomax(1, scale=TIME_SCALE)
    density = (1 - lapse) * model.pdf(rt) + lapse * lapses.pdf(rt)
    mass = (1 - lapse) * (model.cdf(high) - model.cdf(low)) + lapse * (lapses.cdf(high) - lapses.cdf(low))
    return density / mass, lapse * lapses.pdf(rt) / density


@pytest.mark.parametrize("lapse", [0.0, 0.3, tw.Uniform(0.1, 0.5)])
@pytest.mark.parametrize("high", [0.7, np.inf])
def test_truncation_removes_lapses_too(lapse, high):
    trials = tw.read(
        pd.DataFrame({"rt": np.linspace(0.16, 0.69, 12), "x": [0, 1] * 6}), truncate=(0.15, high)
    )
    location = tw.By("x", {0: -1.5, 1: -0.5})
    bound = bind_model(
        tw.Model(tw.ShiftedLogNormal(), lapse=lapse, **LOGNORMAL | {"location": location}), trials, 0.5
    )
    statics = bound.compute_statics(np.zeros((1, len(bound.priors))))
    locations = trials.table["x"].to_numpy() - 1.5
    with np.errstate(invalid="ignore"):
        density, share = compute_truncated_mixture(trials["rt"], locations, statics["lapse"], 0.15, high)
    np.testing.assert_allclose(np.exp(bound.log_likelihood(statics)[0]), density, rtol=1e-9)
    if lapse:
        parameters = bound.evaluate_parameters(Latents(statics))
        np.testing.assert_allclose(bound.likelihood.compute_lapse_probability(parameters, statics)[0], share)


@pytest.mark.parametrize("engine", ["grid", pytest.param("particle", marks=pytest.mark.slow)])
@pytest.mark.parametrize("lapse", [0.3, tw.Uniform(0, 0.6)])
def test_evidence_of_a_path_under_truncation_matches_quadrature(engine, lapse):
    """A path that jumps on every trial gives independent trials, whose likelihood is a single integral."""
    times = np.random.default_rng(0).uniform(0.35, 0.7, 30)
    prior = tw.Uniform(-2.5, 0.5)
    path = tw.RegimeSwitching(jump=1.0, landing=prior, start=prior, bounds=prior.support)
    model = tw.Model(tw.ShiftedLogNormal(), lapse=lapse, **LOGNORMAL | {"location": path})
    trials = tw.read(pd.DataFrame({"rt": times}), truncate=(0.35, 0.7))
    row = tw.fit(trials, model, engine=engine, time_scale=TIME_SCALE, accuracy=0.05, **SERIAL).evidence.iloc[
        0
    ]
    nodes, weights = special.roots_sh_legendre(40)
    rates = np.full(40, lapse) if isinstance(lapse, float) else 0.6 * nodes
    densities = compute_truncated_mixture(times[:, None], 3 * nodes - 2.5, rates[:, None, None], 0.35, 0.7)[0]
    assert row["error"] < 0.15
    assert row["log_evidence"] == pytest.approx(np.log(weights @ (densities @ weights).prod(axis=1)), abs=0.2)


@pytest.mark.parametrize(
    "name", [pytest.param("truncated deadlines", marks=pytest.mark.slow), "truncated go/no-go"]
)
def test_gaussian_and_grid_engines_agree(name):
    model = tw.Model(
        tw.Diffusion(), lapse=0.1, **DIFFUSION | {"drift": tw.RandomWalk(0.1, start=tw.Normal(1, 0.5))}
    )
    table = tw.simulate(model, 1, 60, design=read_trials(CONDITIONS, LIMITS[name]), seed=0)
    trials = tw.read(table, **table.attrs["columns"])
    grid, gaussian = (
        tw.fit(trials, model, engine=engine, time_scale=TIME_SCALE, **SERIAL).evidence["log_evidence"][0]
        for engine in ("grid", "gaussian")
    )
    assert gaussian == pytest.approx(grid, abs=0.2)


def test_evidence_of_hidden_states_under_truncation_matches_a_mixture():
    """A chain whose two rows are equal gives independent trials."""
    times = np.random.default_rng(0).uniform(0.35, 0.7, 30)
    location = tw.HiddenStates(2, up=0.5, down=0.5).values(-2.0, 0.0)
    model = tw.Model(tw.ShiftedLogNormal(), lapse=0.3, **LOGNORMAL | {"location": location})
    study = tw.fit(pd.DataFrame({"rt": times}), model, truncate=(0.35, 0.7), time_scale=TIME_SCALE, **SERIAL)
    densities = compute_truncated_mixture(times[:, None], np.array([-2.0, 0.0]), 0.3, 0.35, 0.7)[0]
    assert study.evidence["log_evidence"][0] == pytest.approx(np.log(densities.mean(axis=1)).sum(), abs=1e-3)


def test_truncation_on_a_coarse_clock_keeps_whole_ticks():
    ticks = np.arange(10, 24) / 30
    trials = tw.read(pd.DataFrame({"rt": np.tile(ticks, 10)}), truncate=(0.31, 0.77))
    model = tw.Model(tw.ShiftedLogNormal(), **LOGNORMAL)
    bound = bind_model(model, annotate_recording(trials, [model]), TIME_SCALE)
    densities = np.exp(bound.log_likelihood(bound.compute_statics(np.zeros((1, 0))))[0, : len(ticks)])
    assert densities.sum() / 30 == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("limit", [0.15, 0.3, 0.6, 5.0, np.inf])
@pytest.mark.parametrize("name", ["density only", "variability", "lba", "negative rate", "lognormal race"])
def test_distribution_function_matches_adaptive_quadrature(name, limit):
    observation = MODELS[name].observation
    bound = bind_model(MODELS[name], read_trials(CONDITIONS, {}), TIME_SCALE)
    parameters = {key: np.array(value) for key, value in bound.fixed_values.items()}
    data = observation.inputs(bound.trials) | {"response": np.zeros(2)}

    def compute_density(time):
        return np.exp(observation.log_density(data | {"rt": np.full(2, time)}, parameters))

    expected = integrate.quad_vec(compute_density, 0, limit, epsrel=1e-7, points=[0.125, 0.2, 0.5])[0]
    actual = np.exp(observation.log_cdf(data | {"rt": np.full(2, limit)}, parameters))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-7)


def simulate_complete_trials(trial_count):
    design = tw.read(CONDITIONS, upper="go")
    return tw.simulate(
        "stationary", 1, trial_count, design=design, values=DIFFUSION | {"lapse": 0.01}, seed=1
    )


def compute_max_z_score(table, **options):
    estimates = tw.fit(tw.read(table, **options), "stationary", **SERIAL).parameters.set_index("parameter")
    return max(
        abs(estimates["mean"][name] - value) / estimates["sd"][name] for name, value in DIFFUSION.items()
    )


def test_truncation_removes_the_bias_of_trimmed_times():
    table = simulate_complete_trials(3000).query("0.3 <= rt <= 0.9")
    assert compute_max_z_score(table, upper="go") > 6
    assert compute_max_z_score(table, upper="go", truncate=(0.3, 0.9)) < 3.5


def test_deadline_column_removes_the_bias_of_one_deadline():
    table = simulate_complete_trials(3000).assign(limit=np.tile([0.45, 0.45, 2, 2], 750))
    table["rt"] = table["rt"].where(table["rt"] < table["limit"])
    assert compute_max_z_score(table, upper="go", deadline=2) > 6
    assert compute_max_z_score(table, upper="go", deadline="limit") < 3.5


@pytest.mark.parametrize("options", [{}, {"deadline": 0.9}])
def test_go_nogo_removes_the_bias_of_missed_trials(options):
    table = simulate_complete_trials(2000)
    table["rt"] = table["rt"].where((table["choice"] == "go") & (table["rt"] < 0.9))
    assert compute_max_z_score(table, upper="go", **options) > 6
    assert compute_max_z_score(table, go_nogo=True, **options) < 3.5


def test_unscored_misses_end_the_truncation_at_the_slowest_response():
    table = simulate_complete_trials(3000).query("rt >= 0.3")
    table["rt"] = table["rt"].where(table["rt"] < 0.8)
    assert compute_max_z_score(table, upper="go", truncate=(0.3, 3)) < 3.5


@pytest.fixture(scope="module")
def limited_trials():
    design = read_trials(CONDITIONS, LIMITS["truncated go/no-go"] | {"truncate": (0.3, np.inf)})
    table = tw.simulate("stationary", 1, 80, design=design, values=DIFFUSION, seed=0)
    trials = tw.read(table, **table.attrs["columns"])
    assert trials.coding == design.coding
    return trials


def test_stored_fit_keeps_the_limits_in_checks_and_forecasts(limited_trials, tmp_path):
    model = tw.preset("stationary").replace(lapse=tw.Beta(1, 30))
    tw.fit(limited_trials, {"m": model}, out=tmp_path, pictures=False, shuffle=False, report=False, **SERIAL)
    fit = tw.load(tmp_path)["1", "m"]
    assert fit.trials.coding == limited_trials.coding
    assert (
        "withheld or past their deadlines truncated to 0.3 to inf s" in fit.bound.likelihood.comparability_key
    )
    forecast = fit.forecast(10).table
    assert forecast["log_density"].notna().all()
    assert forecast["rt_q05"].min() >= 0.3
    assert (forecast["rt_q95"] <= limited_trials["deadline"][-10:]).all()


def test_validation_simulates_withheld_responses(limited_trials):
    config = SimulationConfig(convert_to_design(limited_trials), TIME_SCALE, DIFFUSION)
    trials = simulate_dataset(tw.preset("stationary"), config, np.random.default_rng(0))[1]
    assert not trials["missed"].any()
    assert 0 < trials["choice"].mean() < 1
    np.testing.assert_array_equal(trials["choice"], np.isfinite(trials["rt"]))


def test_networks_refuse_the_limits(limited_trials):
    pytest.importorskip("jax")
    with pytest.raises(tw.InputError, match="cannot model go/no-go trials or truncated times or a column"):
        tw.fit(limited_trials, "random-walk", engine="neural", as_published=True, **SERIAL)
