import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.analysis import conditions, predictive
from trialwise.dynamics.core.expressions import Latents
from trialwise.models.binding import bind_model

FIXED_MODEL = tw.Model(
    tw.Diffusion(), drift=tw.By("kind", {"easy": 2.0, "hard": 0.5}), threshold=1.4, nondecision=0.3, lapse=0.0
)


def build_fixed_latents(bound):
    return Latents(bound.compute_statics(np.zeros((1, 0))))


@pytest.fixture(scope="module")
def table():
    return tw.simulate(FIXED_MODEL, design=pd.DataFrame({"kind": ["easy", "hard"] * 300}), seed=3)


@pytest.fixture(scope="module")
def replicates(table):
    bound = bind_model(FIXED_MODEL, tw.read(table, condition="kind", ignore="trial <= 20"))
    return predictive.Replicates.from_model(bound, build_fixed_latents(bound), 200, np.random.default_rng(0))


def test_condition_statistics_match_data_and_analytic_accuracy(table, replicates):
    summary = replicates.compute_condition_statistics().summarize().set_index(["level", "statistic"])
    for level, drift in ("easy", 2.0), ("hard", 0.5):
        rows = table.query("trial > 20 and kind == @level")
        assert summary.loc[(level, "q70"), "observed"] == pytest.approx(rows["rt"].quantile(0.7))
        assert summary.loc[(level, "mean"), "observed"] == pytest.approx(rows["correct"].mean())
        assert summary.loc[(level, "mean"), "median"] == pytest.approx(
            1 / (1 + np.exp(-1.4 * drift)), abs=0.01
        )
    assert summary["p_higher"].between(0.002, 0.998).all()


def test_a_model_that_ignores_a_condition_misses_it(table):
    bound = bind_model(FIXED_MODEL.replace(drift=1.2), tw.read(table, condition="kind"))
    summary = (
        predictive.Replicates.from_model(bound, build_fixed_latents(bound), 200, np.random.default_rng(0))
        .compute_condition_statistics()
        .summarize()
    )
    assert summary.query("measure == 'correct'")["p_higher"].tolist() == [0, 1]


def test_delta_function_is_the_difference_between_quantiles_of_correct_times(table, replicates):
    quantiles = (
        table.query("trial > 20 and correct == 1").groupby("kind")["rt"].quantile(predictive.QUANTILE_LEVELS)
    )
    summary = replicates.compute_delta_function().summarize()
    assert set(summary["level"]) == {"hard - easy"}
    deltas, means = (summary[summary["measure"] == measure] for measure in ("delta", "rt"))
    np.testing.assert_allclose(deltas["observed"], quantiles["hard"] - quantiles["easy"])
    np.testing.assert_allclose(means["observed"], (quantiles["hard"] + quantiles["easy"]) / 2)
    assert deltas["median"].is_monotonic_increasing and deltas["p_higher"].between(0.002, 0.998).all()


def test_delta_function_defaults_to_incongruent_minus_congruent(table):
    congruent = np.where(table["trial"] % 5 == 0, np.nan, table["kind"] == "hard")
    trials = tw.read(table.assign(matches=congruent), congruent="matches", condition="kind")
    bound = bind_model(FIXED_MODEL, trials)
    replicates = predictive.Replicates.from_model(
        bound, build_fixed_latents(bound), 20, np.random.default_rng(0)
    )
    summary = (
        replicates.compute_delta_function().summarize().query("measure == 'delta' and statistic == 'q50'")
    )
    medians = table.query("trial % 5 != 0 and correct == 1").groupby("kind")["rt"].median()
    assert summary["level"].tolist() == ["incongruent - congruent"]
    assert summary["observed"].item() == pytest.approx(medians["easy"] - medians["hard"])


def test_quantile_probability_and_conditional_accuracy(table, replicates):
    hard = table.query("trial > 20 and kind == 'hard'")
    errors = (
        replicates.compute_quantile_probability().summarize().query("level == 'hard' and response == 'error'")
    )
    expected = [
        1 - hard["correct"].mean(),
        *hard.query("correct == 0")["rt"].quantile(predictive.QUANTILE_LEVELS),
    ]
    np.testing.assert_allclose(errors["observed"], expected)
    quintiles = (
        replicates.compute_conditional_accuracy()
        .summarize()
        .query("level == 'hard' and measure == 'correct'")
    )
    np.testing.assert_allclose(quintiles["observed"], hard.groupby(pd.qcut(hard["rt"], 5))["correct"].mean())
    # With an unbiased starting point, accuracy is independent of the RT.
    np.testing.assert_allclose(quintiles["median"], 1 / (1 + np.exp(-0.7)), atol=0.025)


def test_the_series_is_a_centred_moving_average(table, replicates):
    summary = replicates.compute_moving_averages(5).summarize().set_index(["measure", "trial"])["observed"]
    scored = table.set_index("trial").query("trial > 20")
    np.testing.assert_allclose(
        summary["correct"].loc[21:], scored["correct"].rolling(5, 1, center=True).mean()
    )
    np.testing.assert_allclose(
        summary["rt"].loc[21:], np.exp(np.log(scored["rt"]).rolling(5, 1, center=True).mean())
    )


def test_choices_are_scored_against_the_stimulus():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"subject": 1, "rt": 0.6, "side": rng.choice(["l", "r"], 200), "key": rng.choice(["l", "r"], 200)}
    )
    model = tw.Model(tw.Diffusion(), drift=2.0, threshold=1.5, nondecision=0.3, bias=0.5, lapse=0.0)
    for stimulus, name, observed in (
        ("side", "correct", table["key"] == table["side"]),
        (None, "upper", table["key"] == "r"),
    ):
        bound = bind_model(model, tw.read(table, choice="key", upper="r", stimulus=stimulus))
        row = (
            predictive.Replicates.from_model(bound, None, 100, rng)
            .compute_condition_statistics()
            .summarize()
            .iloc[-1]
        )
        assert (row["measure"], row["observed"]) == (name, observed.mean())
        assert row["median"] == pytest.approx(1 / (1 + np.exp(-3)), abs=0.01)


def test_residuals_are_autocorrelated_only_under_a_misspecified_model():
    rng = np.random.default_rng(0)
    y = np.cumsum(rng.normal(0, 0.15, 400)) + rng.normal(0, 0.5, 400)
    models = {
        "walk": tw.Model(tw.Gaussian(), mean=tw.RandomWalk(0.15), sd=0.5),
        "stationary": tw.Model(tw.Gaussian()),
    }
    study = tw.fit(pd.DataFrame({"subject": "s", "y": y}), models, draws=50, jobs=1, progress=False)
    walk, stationary = (study["s", name].check_residuals(10).table for name in models)
    assert (stationary["observed"] > stationary["q95"]).all()
    assert walk["q95"][0] == pytest.approx(1.645 / np.sqrt(400), rel=0.2)
    assert walk["observed"].abs().max() < 2.5 / np.sqrt(400)
    # Residuals from the smoothed mean would alternate.
    assert (
        pd.Series(y - study["s", "walk"].posterior.trajectories["mean"].mean).autocorr()
        < walk["observed"][0] - 0.08
    )


def test_many_numeric_levels_are_binned_and_many_text_levels_rejected():
    table = pd.DataFrame(
        {
            "subject": 1,
            "y": 0.0,
            "x": np.append(np.arange(300.0), np.nan),
            "word": [f"w{k}" for k in range(301)],
        }
    )
    trials = tw.read(table, condition=["x", "word"])
    codes, labels = conditions.encode_condition_levels(trials, "x")
    assert (np.bincount(codes + 1).tolist(), labels[-1]) == ([1] + [50] * 6, "bin 6")
    assert conditions.find_usable_conditions(trials)[0] == ["x"]
    with pytest.raises(tw.InputError, match="'word' has 301 levels"):
        conditions.encode_condition_levels(trials, "word")


def test_batches_give_each_joint_draw_its_own_replicate(monkeypatch):
    monkeypatch.setattr("trialwise.arrays.MAX_BATCH_CELLS", 3 * 200)
    model = tw.Model(tw.Diffusion(), drift=2.0, threshold=0.5, lapse=0)
    bound = bind_model(model, tw.read(tw.simulate("stationary", 1, 200)))
    nondecision = np.arange(1.0, 11.0)
    statics = {name: np.array([value]) for name, value in bound.fixed_values.items()} | {
        "nondecision": nondecision
    }
    rng = np.random.default_rng(0)
    draws = predictive.simulate_statistics(
        bound,
        Latents(statics),
        10,
        rng,
        lambda replicates: {"conditions": replicates.compute_condition_statistics()},
    )["conditions"]
    medians = (draws.keys["statistic"] == "q50").to_numpy()
    np.testing.assert_allclose(draws.values[:, medians].ravel(), nondecision, atol=0.1)
    assert draws.observed[0, medians] == pytest.approx(np.median(bound.trials["rt"]))
    residuals = predictive.compute_residual_autocorrelation(bound, Latents(statics), 2, rng)
    assert len(np.unique(residuals.observed[:, -1])) > 3
