"""The bundled network, which runs without JAX."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.cli import main
from trialwise.engines.neural import archive, encoder
from trialwise.engines.neural import engine as neural
from trialwise.engines.neural.layout import NetworkDataset, extract_outcomes
from trialwise.engines.neural.network import BUNDLED_NETWORK_DIRECTORY, NETWORK_FILE_NAME, Network
from trialwise.engines.neural.simulator import TrainingSimulator
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_plain_design
from trialwise.validation.network_evaluation import simulate_model_probabilities

MODELS = {name: tw.preset(name, as_published=True) for name in ("random-walk", "mixture", "levy", "regime")}
PATHS = ["drift", "threshold", "nondecision"]


@pytest.fixture(scope="module")
def network():
    return Network.load()


def simulate_table(model, trials=300, seed=0, **values):
    return tw.simulate(MODELS[model], trials=trials, seed=seed, values=values)


def bind_with_covariates(network, model, table):
    bound = bind_model(MODELS[model], tw.read(table, rt_unit="s"))
    return bound, neural.build_network_covariates(network, {model: bound})


def infer_posterior(network, model, table, draws=100):
    return neural.infer_posterior(
        network,
        *bind_with_covariates(network, model, table),
        InferenceOptions(draws=draws),
        np.random.default_rng(0),
    )


@pytest.fixture(scope="module")
def typical_table():
    """A subject with an accuracy of about 80% and response times of about 0.6 s."""
    model = tw.Model(tw.Diffusion(), lapse=0, drift=1.2, threshold=1.2, nondecision=0.3)
    return tw.simulate(model, trials=400)[["subject", "rt", "correct"]]


def fit_neural(table, models="levy", **options):
    trials = tw.read(table, rt_unit="s") if isinstance(table, pd.DataFrame) else table
    return tw.fit(
        trials, models, **{"as_published": True, "engine": "neural", "draws": 50, "jobs": 1} | options
    )


def test_bundled_network_is_small_and_contains_only_numeric_arrays():
    assert sum(file.stat().st_size for file in BUNDLED_NETWORK_DIRECTORY.iterdir()) < 10e6
    with np.load(BUNDLED_NETWORK_DIRECTORY / NETWORK_FILE_NAME, allow_pickle=False) as arrays:
        assert all(arrays[name].dtype.kind in "fu" for name in arrays)


def test_intervals_are_calibrated_for_single_trials_and_block_means(network):
    covered, absolute_z_scores = [], []
    for seed in range(24):
        model = list(MODELS)[seed % 4]
        table = simulate_table(model, seed=seed)
        posterior = infer_posterior(network, model, table)
        truth = table[PATHS].to_numpy(np.float32).T
        low, _, high = np.stack([posterior.trajectories[name].quantiles for name in PATHS], axis=1)
        covered.append(np.mean((low <= truth) & (truth <= high)))
        means = np.array([posterior.paths[name].reshape(100, 6, 50).mean(axis=2) for name in PATHS])
        errors = means.mean(axis=1) - truth.reshape(3, 6, 50).mean(axis=2)
        absolute_z_scores.append(np.abs(errors) / (means.std(axis=1) + 1e-6))
    assert np.mean(covered) == pytest.approx(0.9, abs=0.02 + 3 * np.std(covered) / 24**0.5)
    # Half of a normal error lies within 0.67 SDs. Independent draws for each trial would give about 2.
    assert 0.5 < np.median(absolute_z_scores) < 0.85


def test_draws_reproduce_jump_rate_step_size_and_boundary_mass(network):
    jumps = {"drift.jump": 0.03, "threshold.jump": 0.03}
    regime = infer_posterior(network, "regime", simulate_table("regime", **jumps))
    has_jump = np.diff(regime.paths["threshold"]) != 0
    # Each draw's jump frequency matches its jump probability.
    assert has_jump.mean() == pytest.approx(regime.statics["threshold.jump"].mean(), rel=0.35)
    assert np.corrcoef(has_jump.mean(axis=1), regime.statics["threshold.jump"])[0, 1] > 0.4

    guessing = tw.Model(tw.Diffusion(), lapse=0, drift=0, threshold=2, nondecision=0.3)
    walk = infer_posterior(network, "random-walk", tw.simulate(guessing, trials=300))
    steps = np.diff(walk.paths["threshold"]).std(axis=1)
    assert np.median(steps / walk.statics["threshold.sigma"]) == pytest.approx(1, abs=0.25)
    assert walk.paths["drift"].min() == 0
    assert np.mean(walk.paths["drift"] == 0) > 0.02


def test_marginals_agree_with_grid_engine(network):
    distances, widths = [], []
    for seed in range(6):
        table = simulate_table("random-walk", 150, seed=seed)
        bound, _ = bind_with_covariates(network, "random-walk", table)
        exact = run_inference(bound, InferenceOptions(accuracy=2, draws=50), np.random.default_rng(0))
        approximate = infer_posterior(network, "random-walk", table, 400)
        pairs = [(approximate.trajectories[name], exact.trajectories[name]) for name in PATHS]
        distances.append(
            [
                np.sqrt(np.mean((actual.mean - expected.mean) ** 2)) / expected.sd.mean()
                for actual, expected in pairs
            ]
        )
        widths.append([actual.sd.mean() / expected.sd.mean() for actual, expected in pairs])
    # The RMSE is within 10% of the exact one while the means lie under 0.46 SDs apart; within 20%, 0.66.
    assert (np.median(distances, axis=0) < 0.66).all()
    np.testing.assert_allclose(np.median(widths, axis=0), 1, atol=0.25)


def test_classifier_is_accurate_and_calibrated(network):
    probabilities = simulate_model_probabilities(
        network, TrainingSimulator(MODELS, [build_plain_design(400)], 0.55), 400, 50, np.random.default_rng(0)
    )
    accuracy = (probabilities.argmax(axis=2) == np.arange(4)[:, None]).mean()
    assert accuracy > 0.55
    assert accuracy == pytest.approx(probabilities.max(axis=2).mean(), abs=3 * 0.5 / 200**0.5)


def test_filtered_and_predicted_means_are_causal(network):
    bound, covariates = bind_with_covariates(network, "levy", simulate_table("levy"))
    outcomes = extract_outcomes(bound)
    model = np.eye(4, dtype=np.float32)[[2]]
    altered = outcomes | {"rt": np.where(np.arange(300) < 100, outcomes["rt"], outcomes["rt"] / 2)}
    (filtered, predicted), (other_filtered, other_predicted) = (
        encoder.compute_filtered_means(
            network.layers,
            network.size,
            network.encode_datasets([NetworkDataset(variant, covariates)])[0],
            model,
        )
        for variant in (outcomes, altered)
    )
    np.testing.assert_array_equal(filtered[:100], other_filtered[:100])
    np.testing.assert_array_equal(predicted[:101], other_predicted[:101])
    assert (filtered[100] != other_filtered[100]).all()


def test_packed_datasets_are_encoded_independently(network):
    pairs = [
        bind_with_covariates(network, "levy", simulate_table("levy", 80 + seed, seed)) for seed in range(3)
    ]
    datasets = [NetworkDataset(extract_outcomes(bound), covariates) for bound, covariates in pairs]
    separate_states = np.concatenate(
        [network.encode_datasets([subject])[1].hidden_states for subject in datasets]
    )
    np.testing.assert_allclose(network.encode_datasets(datasets)[1].hidden_states, separate_states, atol=1e-3)


@pytest.mark.parametrize("trials", [50, 5000])
def test_extreme_lengths_with_missed_trials_are_recovered(network, trials):
    table = simulate_table("mixture", trials, seed=1)
    table.loc[20:30, ["rt", "correct"]] = np.nan
    trajectory = infer_posterior(network, "mixture", table, 30).trajectories["threshold"]
    assert np.sqrt(np.mean((trajectory.mean - table["threshold"]) ** 2)) < 2 * np.sqrt(
        np.mean(trajectory.sd**2)
    )
    assert np.isfinite([trajectory.filtered, trajectory.predicted]).all()


def test_fit_command_writes_probabilities_without_evidence(tmp_path, capsys):
    data = tmp_path / "trials.csv"
    tw.simulate(MODELS["levy"], 2, 200).to_csv(data, index=False)
    models = ["--model=levy", "--model=regime", "--as-published", "--engine=neural"]
    with pytest.raises(SystemExit, match="0"):
        main(
            [
                "fit",
                str(data),
                *models,
                "--draws=50",
                "--jobs=1",
                "--no-pictures",
                f"--out={tmp_path / 'out'}",
            ]
        )
    assert "Posterior model probabilities" in capsys.readouterr().out
    evidence = pd.read_csv(tmp_path / "out" / "evidence.csv")
    assert evidence["log_evidence"].isna().all()
    assert (evidence["probability_sd"] > 0).all()
    by_subject = evidence.groupby("subject")["probability"]
    np.testing.assert_allclose(by_subject.sum(), 1, rtol=1e-6)
    odds = evidence["probability"] / by_subject.transform("max")
    np.testing.assert_allclose(evidence["log10_bayes_factor"], np.log10(odds), atol=1e-5)
    assert pd.read_csv(tmp_path / "out" / "trajectories.csv").notna().all(axis=None)
    assert tw.load(tmp_path / "out")["1", "levy"].to_datatree()["posterior"]["drift"].shape == (1, 50, 200)


def test_validation_recovers_paths_and_compares_models(tmp_path):
    models = {name: MODELS[name] for name in ("levy", "regime")}
    result = tw.validate(models, 3, 100, engine="neural", jobs=1, out=tmp_path, progress=False)
    assert result.failures.empty and len(result.evidence) == 12
    np.testing.assert_allclose(result.evidence.groupby(["model", "dataset"])["probability"].sum(), 1)
    assert 0.75 < result.paths["coverage"].mean() < 1


def test_report_runs_permutation_test_that_fit_skipped(typical_table, tmp_path):
    study = fit_neural(typical_table[:60], "random-walk", out=tmp_path, pictures=False, report=False)
    assert pd.read_csv(tmp_path / "change.csv")["changed"].isna().all()
    study.report(jobs=1, progress=False)
    assert pd.read_csv(tmp_path / "change.csv")["changed"].tolist() == [False]


def test_renamed_model_gives_reproducible_results(typical_table):
    first, second = (fit_neural(typical_table, {"renamed": MODELS["levy"]}) for _ in range(2))
    pd.testing.assert_frame_equal(first.trajectories, second.trajectories)
    assert first.records["1", "renamed"].members == fit_neural(typical_table).records["1", "levy"].members


def test_correlations_are_those_of_the_draws(typical_table):
    (fit,) = fit_neural(typical_table, draws=400)
    expected = pd.DataFrame(fit.posterior.statics).corr("spearman")
    np.testing.assert_allclose(
        fit.correlations, expected.loc[fit.correlations.index, fit.correlations.columns], atol=0.1
    )


def test_a_fit_does_not_import_jax():
    code = (
        "import sys, trialwise.engines.neural.engine, trialwise.workflows.train\n"
        "sys.exit('jax' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda table: table.assign(rt=table["rt"] * 60), "typical rt .* units"),
        (lambda table: table.assign(rt=table["rt"] / 60), "typical rt .* units"),
        (lambda table: table.assign(correct=1 - table["correct"]), "not reversed"),
        (lambda table: table[:49], "50 to 5,000 trials"),
    ],
)
def test_out_of_distribution_data_are_rejected(typical_table, transform, message):
    with pytest.raises(tw.InputError, match=message):
        fit_neural(transform(typical_table))


def test_mismatched_model_deadline_or_time_scale_is_rejected(typical_table):
    with pytest.raises(tw.InputError, match="not exactly any of them"):
        fit_neural(typical_table, as_published=False)
    with pytest.raises(tw.InputError, match="not exactly any of them"):
        fit_neural(typical_table, MODELS["levy"].replace(lapse=0.01))
    with pytest.raises(tw.InputError, match="trained with no deadline"):
        fit_neural(tw.read(typical_table, deadline=10))
    with pytest.raises(tw.InputError, match="time scale"):
        fit_neural(typical_table, time_scale=2)


def test_auto_prefers_an_exact_engine(typical_table):
    assert set(
        fit_neural(typical_table, "stationary", engine="auto", network=BUNDLED_NETWORK_DIRECTORY).evidence[
            "engine"
        ]
    ) == {"laplace"}
    with pytest.raises(tw.InputError, match="uses no network"):
        fit_neural(typical_table, engine="grid", network=BUNDLED_NETWORK_DIRECTORY)


def test_published_data_are_flagged_as_unfamiliar(shared):
    study = fit_neural(tw.read(shared / "data" / "colour.csv", subject="id"), draws=10)
    assert len(study) == 14
    assert "unfamiliar" in set(study.flags["flag"])


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:99999] + bytes(8) + data[100007:],
        lambda data: b"text",
    ],
)
def test_corrupt_file_error_includes_remedy(tmp_path, corrupt):
    (tmp_path / NETWORK_FILE_NAME).write_bytes(
        corrupt((BUNDLED_NETWORK_DIRECTORY / NETWORK_FILE_NAME).read_bytes())
    )
    with pytest.raises(tw.InputError, match=r"damaged.*trialwise train"):
        Network.load(tmp_path)


def test_missing_file_and_newer_format_are_rejected(tmp_path):
    with pytest.raises(tw.InputError, match="There is no network"):
        Network.load(tmp_path)
    archive.write_archive(tmp_path / NETWORK_FILE_NAME, {"version": 99})
    with pytest.raises(tw.InputError, match="format 99"):
        Network.load(tmp_path)
