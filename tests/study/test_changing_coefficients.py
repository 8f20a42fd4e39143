"""Drifting and switching coefficients, from the fit to the outputs."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import trialwise as tw
from trialwise.analysis.trial_permutation import find_strata
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model

FORMULA = "log_odds ~ x"
FAST = {"accuracy": 0.5, "draws": 200, "jobs": 1, "progress": False}


def simulate_choices(intercepts, slopes, rng):
    x = rng.standard_normal(len(intercepts))
    choices = rng.random(len(x)) < special.expit(intercepts + slopes * x)
    return pd.DataFrame({"x": x, "choice": np.where(choices, "right", "left")})


def simulate_switching(trial_count, seed):
    """State 0 is biased and ignores x. State 1 follows x."""
    rng = np.random.default_rng(seed)
    states = np.cumsum(rng.random(trial_count) < 0.03) % 2
    return simulate_choices(np.where(states, 0.0, -2.0), np.where(states, 4.0, 0.0), rng).assign(truth=states)


def simulate_drifting(trial_count, seed):
    rng = np.random.default_rng(seed)
    intercepts, slopes = np.cumsum(rng.normal(0, 0.12, (2, trial_count)), axis=1)
    return simulate_choices(intercepts - intercepts.mean(), 1 + slopes - slopes.mean(), rng)


def compute_posterior(name, frame, engine="auto", **read_options):
    bound = bind_model(tw.with_formulas(tw.preset(name), FORMULA), tw.read(frame, **read_options))
    return run_inference(bound, InferenceOptions(accuracy=0.3, draws=100), np.random.default_rng(0), engine)


@pytest.fixture(scope="module")
def switching_study(tmp_path_factory):
    frame = simulate_switching(600, seed=0)
    trials = tw.read(frame.assign(half=np.arange(600) // 300), condition="half")
    out = tmp_path_factory.mktemp("switching")
    return frame, tw.fit(trials, ["logistic", "psytrack", "glm-hmm-2"], formulas=FORMULA, out=out, **FAST)


def test_switching_is_preferred_on_its_own_data_and_counts_as_change(switching_study):
    _, study = switching_study
    evidence = study.evidence.set_index("model")["log_evidence"]
    assert evidence["glm-hmm-2"] > evidence["psytrack"] + 3 > evidence["logistic"]
    assert pd.read_csv(study.folder / "change.csv")["changed"].all()


def test_drift_is_preferred_on_its_own_data():
    frame = simulate_drifting(1000, seed=0)
    drifting, switching = (compute_posterior(name, frame) for name in ("psytrack", "glm-hmm-2"))
    assert drifting.log_evidence > switching.log_evidence + 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 6))
def test_drift_and_switching_are_told_apart(seed):
    for simulate, sign in ((simulate_drifting, 1), (simulate_switching, -1)):
        frame = simulate(2000, seed)
        drifting, switching = (compute_posterior(name, frame) for name in ("psytrack", "glm-hmm-2"))
        assert sign * (drifting.log_evidence - switching.log_evidence) > 3


def test_occupancy_and_curves_recover_the_states(switching_study):
    frame, study = switching_study
    occupancy = study.state_occupancy().table.set_index(["state", "level"])["mean"]
    expected = [frame["truth"].mean(), frame["truth"][:300].mean(), frame["truth"][300:].mean()]
    assert occupancy["state[1]"][["all trials", "0", "1"]].to_numpy() == pytest.approx(expected, abs=0.08)
    assert occupancy.groupby("level").sum().to_numpy() == pytest.approx(1)

    curves = study.psychometric_curves().table
    assert set(curves["response"]) == {"right"}
    assert curves["trials"].sum() == pytest.approx(len(frame))
    expected = special.expit(np.where(curves["state"] == "state[1]", 4 * curves["value"], -2))
    for column in ("median", "observed"):
        assert np.abs(curves[column] - expected).mean() < 0.08


def test_curve_without_states_has_the_proportions_of_the_data(switching_study):
    frame, study = switching_study
    table = study.psychometric_curves("x > 0", model="logistic").table
    expected = (frame["choice"] == "right").groupby(frame["x"] > 0).mean()
    assert table["observed"].to_numpy() == pytest.approx(expected.to_numpy())
    with pytest.raises(tw.InputError, match="no hidden states"):
        study.state_occupancy(model="psytrack")


def test_outputs_have_every_coefficient_and_the_states(switching_study):
    _, study = switching_study
    directory = study.folder
    trajectories = pd.read_csv(directory / "trajectories.csv")
    for model in ("psytrack", "glm-hmm-2"):
        names = set(trajectories.loc[trajectories["model"] == model, "parameter"])
        assert {"log_odds.Intercept", "log_odds.x"} <= names
    loaded = tw.load(directory)
    labels = [axes.get_ylabel() for axes in loaded.plot(loaded.subjects[0]).axes]
    assert labels[1:4] == ["P(state)", "log_odds.Intercept", "log_odds.x"]
    for kind, check in (
        ("occupancy", loaded.state_occupancy()),
        ("psychometric", loaded.psychometric_curves()),
    ):
        stored = pd.read_csv(directory / f"{kind}.csv").query("model == 'glm-hmm-2'")
        assert stored["median"].to_numpy() == pytest.approx(check.table["median"].to_numpy(), abs=1e-6)
        assert len(list((directory / "pictures" / kind).glob("*.png"))) == 1
    report = (directory / "report.html").read_text(encoding="utf-8")
    for text in ("<h3>Hidden states</h3>", "Psychometric curves: glm-hmm-2", "right is the upper"):
        assert text in report


@pytest.mark.parametrize("name", ["psytrack", "glm-hmm-2"])
def test_forecasts_beat_those_of_constant_coefficients(switching_study, name):
    _, study = switching_study
    changing, constant = (study[study.subjects[0], key].forecast(60).table for key in (name, "logistic"))
    assert changing["log_density"].sum() > constant["log_density"].sum()


@pytest.mark.parametrize("engine", ["grid", "particle"])
def test_engines_without_permutations_order_the_states(engine):
    frame = simulate_switching(150, seed=1)
    expected = compute_posterior("glm-hmm-2", frame)
    # A path without effect rules out the engine for hidden states alone.
    regression = tw.Regression("x", coefficients=tw.HiddenStates(2))
    unused_path = 0.0 * tw.Shared("unused", tw.RandomWalk(0.1))
    model = tw.Model(tw.Logistic(), log_odds=regression + unused_path if engine == "grid" else regression)
    options = InferenceOptions(accuracy=0.2, draws=100)
    actual = run_inference(bind_model(model, tw.read(frame)), options, np.random.default_rng(0), engine)
    assert actual.log_evidence == pytest.approx(expected.log_evidence, abs=0.4)  # one copy is 0.69 too low
    assert (actual.statics["log_odds[state 0].x"] < actual.statics["log_odds[state 1].x"]).all()


def test_precomputed_lags_move_with_their_trials():
    rng = np.random.default_rng(0)
    choices = np.cumsum(rng.random(400) < 0.2) % 2
    frame = pd.DataFrame({"choice": choices, "previous": np.append([0, 0], 2 * choices[:-2] - 1)})
    trials = tw.read(frame.assign(blocked=np.arange(400) // 25 % 2))
    for column, stratum_count in (("previous", 1), ("blocked", 2)):
        bound = bind_model(tw.with_formulas(tw.preset("psytrack"), f"log_odds ~ {column}"), trials)
        assert len(np.unique(find_strata(bound))) == stratum_count


@pytest.mark.parametrize("name", ["logistic", "psytrack", "glm-hmm-2"])
def test_separable_choices_are_flagged_and_finite(name):
    x = np.random.default_rng(0).standard_normal(120)
    (fit,) = tw.fit(pd.DataFrame({"x": x, "choice": (x > 0.3) * 1}), name, formulas=FORMULA, **FAST)
    assert "separable" in [flag.name for flag in fit.flags]
    assert np.isfinite([fit.log_evidence, fit.error, *fit.parameters["mean"]]).all()


def test_overlapping_choices_are_not_flagged(switching_study):
    assert "separable" not in set(switching_study[1].flags["flag"])


@pytest.mark.parametrize("name", ["psytrack", "glm-hmm-2"])
@pytest.mark.parametrize(
    ("formula", "message"), [("x + one", "one never varies"), ("x + double", "double follows exactly from x")]
)
def test_constant_and_collinear_regressors_are_named(name, formula, message):
    frame = simulate_switching(50, seed=0).assign(one=1.0, double=lambda rows: 2 * rows["x"])
    with pytest.raises(tw.InputError, match=message):
        tw.fit(frame, name, formulas=f"log_odds ~ {formula}")


def test_sessions_of_one_trial_are_flagged_or_named():
    trials = tw.read(simulate_switching(60, seed=0).assign(session=np.arange(60)), session="session")
    for fit in tw.fit(trials, ["psytrack", "glm-hmm-2"], formulas=FORMULA, **FAST):
        assert "short-sessions" in [flag.name for flag in fit.flags]
        assert np.isfinite([fit.log_evidence, fit.error]).all()
    with pytest.raises(tw.InputError, match="no session has more than 1 trial"):
        tw.fit(trials, "psytrack", formulas="log_odds ~ lag(choice, fill='left')")


@pytest.mark.parametrize("formula", ["x", "x + lag(choice, fill=0.5)"])
def test_perseveration_is_not_change(formula):
    regression = tw.Regression("x + lag(choice, fill=0.5)")
    values = {"log_odds.Intercept": -0.5, "log_odds.x": 1.0, "log_odds.lag(choice)": 1.0}
    design = pd.DataFrame({"x": np.random.default_rng(0).standard_normal(600)})
    table = tw.simulate(tw.Model(tw.Logistic(), log_odds=regression), design=design, values=values, seed=0)
    study = tw.fit(table, "psytrack", formulas=f"log_odds ~ {formula}", **FAST)
    assert study.check_change(jobs=1).table["changed"].tolist() == [False]


@pytest.mark.slow
def test_pooled_states_recover_the_common_coefficients():
    frame = pd.concat([simulate_switching(300, seed).assign(subject=seed) for seed in range(4)])
    study = tw.fit(frame, "glm-hmm-2", formulas=FORMULA, pool=True, **FAST)
    means = study.population.set_index("parameter")["mean"]
    expected = {"[state 0].Intercept": -2, "[state 0].x": 0, "[state 1].Intercept": 0, "[state 1].x": 4}
    assert {name: means[f"log_odds{name}"] for name in expected} == pytest.approx(expected, abs=0.9)
