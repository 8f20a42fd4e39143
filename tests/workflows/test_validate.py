"""`validate`, on models that take milliseconds to fit."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines import registry
from trialwise.engines.exact import ExactMethod
from trialwise.engines.posterior_builder import assemble_posterior
from trialwise.errors import FailedFitWarning
from trialwise.inference.importance import ImportanceSample
from trialwise.models.binding import bind_model
from trialwise.plots.style import encode_png
from trialwise.priors import normal_log_density
from trialwise.results.posterior import ModelProbability
from trialwise.validation.datasets import SimulationConfig, simulate_dataset
from trialwise.workflows.designs import resolve_designs

FREE = tw.Model(tw.Gaussian(), mean=tw.Normal(0, 1), sd=1.0)
NULL = tw.Model(tw.Gaussian(), mean=0.0, sd=1.0)
# The path is often on a bound, so ties matter.
WALK = tw.Model(tw.Gaussian(), mean=tw.RandomWalk(tw.HalfNormal(0.5), bounds=(-1, 1)), sd=0.7)
QUIET = {"jobs": 1, "progress": False}


@pytest.fixture
def register_engine(monkeypatch):
    """Register an engine for FREE and NULL that draws from the closed form, transformed by `distort`."""
    built_in_methods = registry.EXACT_METHODS

    def register(distort=lambda mean, sd: (mean, sd), postprocess=lambda posterior: posterior):
        def infer(bound, options, rng):
            y = bound.trials.table["y"].to_numpy()
            mean, sd = distort(y.sum() / (len(y) + 1), (len(y) + 1) ** -0.5)
            scores = rng.normal(mean, sd, (options.draws or 1, len(bound.priors)))
            evidence = stats.norm.logpdf(y).sum()
            evidence += len(bound.priors) * (y.sum() ** 2 / (len(y) + 1) - math.log(len(y) + 1)) / 2
            prior = normal_log_density(scores).sum(axis=1)
            integral = ImportanceSample(scores, prior, np.full(len(scores), evidence), np.zeros((0, len(y))))
            latents = Latents(bound.compute_statics(scores)) if options.draws else None
            return postprocess(assemble_posterior("test", bound, integral, latents, options))

        method = ExactMethod("test", lambda _: None, infer, lambda _: 0.0)
        monkeypatch.setattr(registry, "EXACT_METHODS", (*built_in_methods, method))
        return {"engine": "test", **QUIET}

    return register


def test_laplace_engine_is_calibrated_and_model_recovery_matches_theory():
    trials, datasets = 16, 100
    result = tw.validate({"free": FREE, "null": NULL}, datasets, trials, **QUIET)
    assert result.calibrated
    assert result.calibration["parameter"].tolist() == ["mean", "log likelihood"]
    row = result.recovery.iloc[0]
    assert row["rmse"] == pytest.approx((trials + 1) ** -0.5, rel=3 / math.sqrt(2 * datasets))
    assert abs(row["coverage"] - 0.9) < 3 * math.sqrt(0.09 / datasets)
    # The free model is the most probable if the squared sum of the data exceeds this.
    threshold = (trials + 1) * math.log(trials + 1)
    chosen = result.confusion.query("chosen == 'free'")
    for share, variance in zip(chosen["share"], (trials * (trials + 1), trials), strict=True):
        expected = stats.chi2.sf(threshold / variance, 1)
        assert abs(share - expected) < 3 * math.sqrt(expected * (1 - expected) / datasets)
    assert (result.calibration_error["p_value"] > 0.01).all()
    assert "recognises free less than 80%" in repr(result)


def test_grid_engine_is_calibrated():
    result = tw.validate(WALK, 60, 20, **QUIET)
    assert result.calibrated
    assert result.calibration["quantity"].tolist() == ["static", "one trial", "mean over trials", "data"]
    path = result.recovery.query("quantity == 'all trials'").iloc[0]
    assert abs(path["coverage"] - 0.9) < 3 * path["coverage_error"]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["stationary", "levy"])
def test_presets_are_calibrated(model):
    assert tw.validate(model, 200, 60).calibrated


@pytest.mark.parametrize(
    ("distort", "failing"),
    [
        (lambda mean, sd: (mean, sd), None),
        (lambda mean, sd: (mean + sd, sd), "mean"),
        (lambda mean, sd: (mean, sd / 3), "mean"),
        (lambda mean, sd: (mean, sd * 3), "mean"),
        (lambda mean, sd: (0, 1), "log likelihood"),
    ],
    ids=["correct", "shifted", "too narrow", "too wide", "ignores the data"],
)
def test_calibration_fails_for_a_biased_sampler(register_engine, distort, failing):
    result = tw.validate(FREE, 80, 16, **register_engine(distort))
    failed = result.calibration.query("not calibrated")["parameter"].tolist()
    assert failing in failed if failing else not failed
    assert ("FAILS" in repr(result)) == (not result.calibrated) == bool(failing)
    outside = result.ecdf.query("ecdf < lower or ecdf > upper")
    assert outside["parameter"].unique().tolist() == failed


def test_engine_without_evidence_gives_same_model_recovery(register_engine):
    def remove_evidence(posterior):
        probability = ModelProbability(posterior.log_evidence + 7, ())
        return replace(posterior, log_evidence=math.nan, error=math.nan, model_probability=probability)

    models = {"free": FREE, "null": NULL}
    exact, without_evidence = (
        tw.validate(models, 8, 16, **register_engine()),
        tw.validate(models, 8, 16, **register_engine(postprocess=remove_evidence)),
    )
    assert without_evidence.evidence["log_evidence"].isna().all()
    pd.testing.assert_frame_equal(exact.confusion, without_evidence.confusion)
    assert exact.calibrated is None
    assert "not judged" in repr(exact)


def fail_after(count, error):
    """Return a `postprocess` that raises `error` after `count` calls, and the list of its calls."""
    calls = []

    def postprocess(posterior):
        calls.append(None)
        if len(calls) == count + 1:
            raise error
        return posterior

    return postprocess, calls


def test_interrupted_run_saves_results_and_resumes(register_engine, tmp_path, capsys):
    uninterrupted = tw.validate(FREE, 6, 10, **register_engine())
    postprocess, calls = fail_after(4, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        tw.validate(
            FREE, 5, 10, out=tmp_path, **register_engine(postprocess=postprocess) | {"progress": True}
        )
    assert "5 data sets, roughly 0:00:0" in capsys.readouterr().err
    assert pd.read_csv(tmp_path / "recovery.csv")["datasets"].tolist() == [4]
    assert tw.Validation.load(tmp_path).failures["dataset"].tolist() == [5]
    (tmp_path / "datasets" / "model__2.json").write_text('{"run": ')
    resumed = tw.validate(FREE, 6, 10, out=tmp_path, **register_engine(postprocess=postprocess))
    assert len(calls) == 5 + 3
    pd.testing.assert_frame_equal(resumed.estimates, uninterrupted.estimates)
    assert not (tmp_path / "recovery_failures.csv").exists()


def test_results_of_other_runs_are_neither_reused_nor_deleted(register_engine, tmp_path):
    options = {"out": tmp_path, **register_engine()}
    (tmp_path / "confusion.csv").write_text("mine")
    with pytest.raises(tw.InputError, match=r"confusion\.csv"):
        tw.validate(FREE, 2, 10, overwrite=True, **options)
    (tmp_path / "confusion.csv").unlink()
    first = tw.validate(FREE, 2, 10, **options)
    for difference, arguments, overrides in [
        ("seed", (FREE, 2, 10), {"seed": 1}),
        ("design", (FREE, 2, 11), {}),
        ("models", (NULL, 2, 10), {}),
    ]:
        with pytest.raises(tw.InputError, match=f"differs in its {difference}"):
            tw.validate(*arguments, **options, **overrides)
    pd.testing.assert_frame_equal(tw.Validation.load(tmp_path).estimates, first.estimates)
    other = tw.validate({"other": FREE}, 1, 10, overwrite=True, **options)
    assert [path.name for path in tmp_path.glob("datasets/*")] == ["other__1.json"]
    assert not list(tmp_path.glob("*__model.png"))
    assert other.estimates["truth"][0] != first.estimates["truth"][0]


def test_failed_dataset_is_reported_and_others_continue(register_engine):
    with pytest.warns(FailedFitWarning, match="injected failure"):
        result = tw.validate(
            FREE, 3, 10, **register_engine(postprocess=fail_after(1, tw.FitError("injected failure"))[0])
        )
    assert result.failures["dataset"].tolist() == [2]
    assert "left out: 1" in repr(result)
    with pytest.raises(tw.FitError, match="No data set could be fitted"):
        tw.validate(
            FREE, 1, 10, **register_engine(postprocess=fail_after(0, tw.FitError("injected failure"))[0])
        )


def test_workers_and_a_cluster_give_the_same_results():
    distributed = pytest.importorskip("distributed")
    models = {"free": FREE, "null": NULL}
    serial = tw.validate(models, 2, 10, **QUIET)
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    local |= {"processes": False, "scheduler_kwargs": {"dashboard": False}}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        remote = tw.validate(models, 2, 10, scheduler=cluster.scheduler_address, progress=False)
    for other in (remote, tw.validate(models, 2, 10, jobs=2, progress=False)):
        pd.testing.assert_frame_equal(other.estimates, serial.estimates)
        pd.testing.assert_frame_equal(other.evidence, serial.evidence)


def test_from_fits_simulates_at_each_subjects_values():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"subject": np.repeat(["a", "b"], 60), "y": rng.normal(np.repeat([-0.6, 0.6], 60), 0.7)}
    )
    walk = WALK.replace(mean=tw.RandomWalk(tw.HalfNormal(0.002)))
    study = tw.fit(data, {"free": FREE, "walk": walk}, **QUIET)
    result = tw.validate(datasets=4, fits=study, **QUIET)
    means = result.estimates.query("parameter == 'mean' and quantity != 'one trial'")
    expected = data.groupby("subject")["y"].mean().to_numpy()[(means["dataset"] - 1) % 2]
    assert len(means) == 8
    assert np.abs(means["truth"] - expected).max() < 4 / math.sqrt(60)
    assert result.calibrated is None
    assert result.calibration.empty and result.calibration_error.empty
    assert result.confusion["count"].sum() == 8
    assert encode_png(result.plot_confusion())
    with pytest.raises(tw.InputError, match="drawn from the prior"):
        result.plot_calibration("free")
    assert tw.validate("free", 1, 500, fits=study.folder, **QUIET).estimates["sd"][0] < 0.05
    with pytest.raises(tw.InputError, match="no fits of 'levy'"):
        tw.validate("levy", fits=study)


@pytest.mark.parametrize("name", ["stationary", "rl-diffusion", "observer-dynamic", "observer-diffusion"])
def test_simulated_trials_reproduce_true_parameters_and_outcomes(name):
    model, rng = tw.preset(name), np.random.default_rng(0)
    (design,) = resolve_designs([model], None, 60, rng)
    truth, trials = simulate_dataset(model, SimulationConfig(design, 0.55), rng)
    bound = bind_model(model, trials, 0.55)
    for parameter, values in bound.evaluate_parameters(Latents(truth.statics, truth.latent_paths)).items():
        np.testing.assert_allclose(np.broadcast_to(values, (1, 60)), truth.parameters[parameter])
    for outcome, values in truth.outcomes.items():
        answered = ~trials["missed"]
        np.testing.assert_array_equal(bound.likelihood.data[outcome][answered], values[0, answered])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"models": None}, "Name a model"),
        ({"datasets": 0}, "`datasets` must be an integer .* got 0"),
        ({"datasets": 10**9}, "`datasets`"),
        ({"trials": None}, "`trials`"),
        ({"engine": "grid"}, "no random path"),
        ({"models": [FREE, "stationary"]}, "'stationary' cannot be fitted to data from 'model-1'"),
        ({"models": ["stationary", tw.Model(tw.Gaussian("rt"))]}, "different data cannot be ranked"),
        ({"formulas": "mean ~ absent"}, "no column 'absent'"),
        ({"fits": "nowhere"}, "holds no fits"),
    ],
)
def test_invalid_requests_fail_before_any_fit(arguments, message, tmp_path):
    with pytest.raises(tw.InputError, match=message):
        tw.validate(**{"models": FREE, "trials": 10, "out": tmp_path / "out"} | arguments)
    assert not (tmp_path / "out").exists()


def test_model_names_are_escaped_in_outputs(register_engine, tmp_path):
    names = ["=1+1", "../$\\frac$"]
    tw.validate(dict(zip(names, (FREE, NULL), strict=True)), 2, 10, out=tmp_path / "out", **register_engine())
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert set(pd.read_csv(tmp_path / "out" / "confusion.csv")["chosen"]) == {"'=1+1", names[1]}
    assert len(list(tmp_path.glob("out/*.png"))) == 3
