"""A network for the published models, compared with the grid engine on the same data.

    python benchmarks/neural_exact.py                                   one simulation of each model
    python benchmarks/neural_exact.py --sets 8 --paths-only             the figures of docs/accuracy.md
    python benchmarks/neural_exact.py --sets 0 --colour colour.csv      the paper's data, for each subject

Exact fits take seconds each. With --cache they are stored, and an interrupted run resumes.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import softmax

import trialwise as tw
from trialwise.arrays import Array, Arrays
from trialwise.engines.neural import engine as neural
from trialwise.engines.neural.layout import NetworkDataset, extract_outcomes
from trialwise.engines.neural.network import BUNDLED_NETWORK_DIRECTORY, Network
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model
from trialwise.results.posterior import Posterior

MODELS = {name: tw.preset(name, as_published=True) for name in ("random-walk", "mixture", "levy", "regime")}
PATHS = ("drift", "threshold", "nondecision")
TRIAL_COUNT = 768
WINDOW_LENGTH = 50
DRAW_COUNT = 200
# An error of this size in the log evidence rarely changes which model is best.
EXACT_ACCURACY = 1.0


def summarize_paths(posterior: Posterior) -> Arrays:
    """Return the (path, trial) summaries, and the (path, window) posterior SD of each window's mean."""
    summaries = {
        statistic: np.array([getattr(posterior.trajectories[name], statistic) for name in PATHS])
        for statistic in ("mean", "sd", "filtered", "quantiles")
    }
    length = TRIAL_COUNT - TRIAL_COUNT % WINDOW_LENGTH
    draws = np.array([posterior.paths[name][:, :length] for name in PATHS], dtype=float)
    window_means = draws.reshape(*draws.shape[:2], -1, WINDOW_LENGTH).mean(axis=3)
    return summaries | {"window": window_means.std(axis=1, ddof=1)}


def fit_exactly(trials: tw.Trials, model: str, cache_file: Path, all_evidence: bool = True) -> Arrays:
    """Return the path summaries and log evidence of `model`; with `all_evidence`, every log evidence."""
    results: dict[str, Any] = dict(np.load(cache_file)) if cache_file.exists() else {}
    if results and not np.array_equal(results["rt"], trials["rt"]):
        raise SystemExit(f"{cache_file} belongs to other data. Give another --cache.")
    rng = np.random.default_rng(0)
    cached_count = len(results)
    if not results:
        options = InferenceOptions(EXACT_ACCURACY, DRAW_COUNT)
        posterior = run_inference(bind_model(MODELS[model], trials), options, rng)
        results |= summarize_paths(posterior)
        results |= {"rt": trials["rt"], model: posterior.log_evidence}
    for name in MODELS:
        if all_evidence and name not in results:
            options = InferenceOptions(EXACT_ACCURACY, draws=0)
            results[name] = run_inference(bind_model(MODELS[name], trials), options, rng).log_evidence
    if len(results) > cached_count:
        temporary_file = cache_file.with_suffix(".partial.npz")
        np.savez(temporary_file, **results)
        temporary_file.replace(cache_file)
    return results


def fit_with_network(network: Network, trials: tw.Trials, model: str) -> tuple[Posterior, Array]:
    """Return the posterior under `model`, and the probabilities of the network's models."""
    bound = bind_model(MODELS[model], trials)
    covariates = neural.build_network_covariates(network, {model: bound})
    options = InferenceOptions(draws=DRAW_COUNT)
    posterior = neural.infer_posterior(network, bound, covariates, options, np.random.default_rng(0))
    subject = NetworkDataset(extract_outcomes(bound), covariates)
    return posterior, network.predict_model_probabilities([subject]).probabilities[0]


def simulate_subject(model: str, index: int) -> tuple[tw.Trials, Array]:
    """Return the trials of data set `index`, and the true (path, trial) values."""
    seed = 10**6 + 1000 * index + list(MODELS).index(model)
    table = tw.simulate(MODELS[model], trials=TRIAL_COUNT, seed=seed)
    return tw.read(table, rt_unit="s"), table[list(PATHS)].to_numpy().T


def score_paths(approximate: Arrays, exact: Arrays, truth: Array) -> pd.DataFrame:
    """Return a row of mean scores for each path."""
    rounded_truth = truth.astype(np.float32)
    quantiles = approximate["quantiles"]
    scores = {
        "mse": (approximate["mean"] - truth) ** 2,
        "exact_mse": (exact["mean"] - truth) ** 2,
        "coverage": (quantiles[:, 0] <= rounded_truth) & (rounded_truth <= quantiles[:, -1]),
        "window_sd": approximate["window"],
        "exact_window_sd": exact["window"],
        "filtered_mse": (approximate["filtered"] - truth) ** 2,
        "exact_filtered_mse": (exact["filtered"] - truth) ** 2,
    }
    return pd.DataFrame({name: values.mean(axis=1) for name, values in scores.items()}).assign(path=PATHS)


def format_mean(values: Array | pd.Series) -> str:
    return f"{np.mean(values):.3f} ± {pd.Series(values).sem():.3f}"


def format_ratio(numerators: pd.Series, denominators: pd.Series, power: float) -> str:
    """Format a power of the ratio of two means, with the delta method's error for paired values."""
    ratio = (numerators.mean() / denominators.mean()) ** power
    relative_error = (numerators / numerators.mean() - denominators / denominators.mean()).sem()
    return f"{ratio:.3f} ± {power * ratio * relative_error:.3f}"


def format_scores(scores: pd.DataFrame) -> pd.Series:
    window_sd_errors = (scores["window_sd"] / scores["exact_window_sd"] - 1).abs()
    return pd.Series(
        {
            "RMSE": f"{scores['mse'].mean() ** 0.5:.3f}",
            "exact": f"{scores['exact_mse'].mean() ** 0.5:.3f}",
            "ratio": format_ratio(scores["mse"], scores["exact_mse"], 0.5),
            "90% coverage": format_mean(scores["coverage"]),
            "SD of 50-trial mean / exact": format_ratio(scores["window_sd"], scores["exact_window_sd"], 1),
            "sets within 25%": f"{(window_sd_errors < 0.25).mean():.0%}",
            "filtered RMSE / exact": format_ratio(scores["filtered_mse"], scores["exact_filtered_mse"], 0.5),
        }
    )


def compare_on_simulations(
    network: Network, models: list[str], dataset_count: int, cache_directory: Path, all_evidence: bool
) -> None:
    path_scores, selections = [], []
    for index in range(dataset_count):
        for model in models:
            trials, truth = simulate_subject(model, index)
            exact = fit_exactly(trials, model, cache_directory / f"{model}-{index}.npz", all_evidence)
            posterior, probabilities = fit_with_network(network, trials, model)
            path_scores.append(score_paths(summarize_paths(posterior), exact, truth).assign(model=model))
            if len(models) > 1 and all(name in exact for name in MODELS):
                expected = softmax([exact[name] for name in MODELS])
                true_index = list(MODELS).index(model)
                distance = np.abs(probabilities - expected).sum() / 2
                selections.append(
                    [probabilities.argmax() == true_index, expected.argmax() == true_index, distance]
                )
    table = pd.concat(path_scores)
    print(f"{dataset_count * len(models)} simulations of {TRIAL_COUNT} trials; ± is a standard error")
    groups = list(table.groupby("model", sort=False))
    if len(models) > 1:
        groups.insert(0, ("all", table))
    for name, scores in groups:
        print(f"\n{name}\n{scores.groupby('path', sort=False).apply(format_scores).to_string()}")
    if selections:
        network_correct, exact_correct, distances = np.array(selections, dtype=float).T
        print(
            f"\nTrue model selected, on {len(selections)} sets: network {format_mean(network_correct)}, "
            f"exact {format_mean(exact_correct)}, difference {format_mean(network_correct - exact_correct)}"
        )
        print(f"Total variation between the probabilities: {format_mean(distances)}")


def compare_on_colour_data(network: Network, data_file: Path, cache_directory: Path) -> None:
    rows = []
    for subject, trials in tw.read(data_file, subject="id").by_subject():
        exact = fit_exactly(trials, "levy", cache_directory / f"colour-{subject}.npz")
        posterior, probabilities = fit_with_network(network, trials, "levy")
        expected = softmax([exact[name] for name in MODELS])
        mse = np.mean((summarize_paths(posterior)["mean"] - exact["mean"]) ** 2, axis=1)
        distances = np.sqrt(mse / np.mean(exact["sd"] ** 2, axis=1))
        cells = ["{:.2f} ({:.2f})".format(*pair) for pair in zip(probabilities, expected, strict=True)]
        rows.append([subject, *cells, *distances, posterior.diagnostics["strangeness"]])
    table = pd.DataFrame(rows, columns=["subject", *MODELS, *PATHS, "OOD score"])
    print("\nModel probabilities (exact); the Lévy model's paths, in posterior SDs from the exact means")
    print(table.round(2).to_string(index=False))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sets", type=int, default=1, help="simulations of each model")
    parser.add_argument("--paths-only", action="store_true", help="compute no evidence for the other models")
    parser.add_argument("--network", type=Path, default=BUNDLED_NETWORK_DIRECTORY)
    parser.add_argument("--cache", type=Path)
    parser.add_argument("--colour", type=Path, help="the data of Schumacher et al. (2025)")
    options = parser.parse_args()
    network = Network.load(options.network)
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = options.cache or Path(temporary_directory)
        cache_directory.mkdir(exist_ok=True)
        if options.sets:
            models = list(network.layout.models)
            compare_on_simulations(network, models, options.sets, cache_directory, not options.paths_only)
        if options.colour:
            compare_on_colour_data(network, options.colour, cache_directory)


if __name__ == "__main__":
    main()
