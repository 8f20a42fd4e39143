"""The Monte Carlo study of Daunizeau et al. (2010): do response times identify the observer model?

Series A simulates static observers and series B dynamic ones, at three signal-to-noise ratios. Variational
Laplace fits both models to every run. The script prints the tables and draws the figures:

    python examples/observer_monte_carlo.py --out monte-carlo
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import trialwise as tw

# Each series' model, the name of its omega, and the ranges of log omega, log time cost and log sensitivity.
SERIES = {
    "A": ("observer-static", "observer.variance", [(-1, 2), (-4, -2.5), (1.3, 1.9)]),
    "B": ("observer-dynamic", "observer.volatility", [(-2, 0.5), (-4, -2.5), (1.3, 1.9)]),
}
MODELS = {name: tw.preset(name, as_published=True) for name, _, _ in SERIES.values()}
DECIBELS = (0, 20, 40)


def simulate_runs(
    run_count: int, trial_count: int, seed: int
) -> Iterator[tuple[str, int, pd.Series, tw.Trials]]:
    """Yield each run's series, signal-to-noise ratio, true log parameters and trials. All share a design."""
    rng = np.random.default_rng(seed)
    design = tw.read(
        tw.simulate("stationary", 1, trial_count, design="sequence", seed=seed).assign(correct=1)
    )
    for series, (model, omega, ranges) in SERIES.items():
        for _ in range(run_count):
            truth = pd.Series(rng.uniform(*np.transpose(ranges)), [omega, "time_cost", "sensitivity"])
            noiseless = tw.simulate(MODELS[model], design=design, values={**np.exp(truth), "sd": 0.0})
            times = noiseless["rt"].fillna(0.0).to_numpy()  # a decision time of 0 is a missed trial
            for decibels in DECIBELS:
                noisy = times + times.std() * 10 ** (-decibels / 20) * rng.standard_normal(trial_count)
                # The noise may make a time negative, which `read` would reject.
                yield series, decibels, truth, replace(design, frame=design.frame.assign(rt=noisy))


def fit_run(series: str, decibels: int, truth: pd.Series, trials: tw.Trials) -> dict[str, object]:
    fits = {name: tw.variational_laplace(trials, model) for name, model in MODELS.items()}
    true_fit = fits.pop(SERIES[series][0])
    (other_fit,) = fits.values()
    errors = (true_fit.mean - truth)[truth.index].to_numpy()
    sds = np.sqrt(np.diag(true_fit.covariance.loc[truth.index, truth.index]))
    return {
        "series": series,
        "dB": decibels,
        "advantage": true_fit.free_energy - other_fit.free_energy,
        "perceptual_error": errors[0] ** 2,
        "response_error": errors[1] ** 2 + errors[2] ** 2,
        "covered": np.mean(np.abs(errors) < 1.96 * sds),
    }


def summarize_runs(results: pd.DataFrame) -> pd.DataFrame:
    """Return the true model's wins, mean advantage, mean squared errors and coverage in each condition."""
    groups = results.assign(wins=results["advantage"] > 0).groupby(["series", "dB"])
    return groups.mean().assign(wins=groups["wins"].sum())[["wins", *results.columns[2:]]]


def plot_histograms(results: pd.DataFrame, labels_by_column: dict[str, str], log_scale: bool) -> Figure:
    figure = Figure((9, 3 * len(labels_by_column)), layout="constrained")
    panel_rows = figure.subplots(len(labels_by_column), 2, squeeze=False)
    for panels, (column, label) in zip(panel_rows, labels_by_column.items(), strict=True):
        for axes, (series, runs) in zip(panels, results.groupby("series"), strict=True):
            values = np.log10(runs[column]) if log_scale else runs[column]
            bins = np.histogram_bin_edges(values, 40)
            for decibels in DECIBELS:
                axes.hist(values[runs["dB"] == decibels], bins, alpha=0.6, label=f"{decibels} dB")
            axes.set(title=f"Series {series}: {SERIES[series][0]}", xlabel=label, ylabel="runs")
            axes.legend(frameon=False)
    return figure


def plot_recovered_beliefs(seed: int) -> Figure:
    """Plot the beliefs that `tw.fit` recovers from one dynamic observer's times, and the true prediction."""
    values = {"observer.volatility": 0.3, "time_cost": 0.03, "sensitivity": 5.0, "sd": 0.07}
    table = tw.simulate(MODELS["observer-dynamic"], 1, 100, values=values, seed=seed)
    (fit,) = tw.fit(table, "observer-dynamic", as_published=True, jobs=1, progress=False)
    figure = fit.plot_observer()
    figure.axes[0].plot(table["trial"], table["prediction"], "k:", lw=1)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("monte-carlo"))
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    runs = list(simulate_runs(options.runs, options.trials, options.seed))
    start = time.perf_counter()
    results = pd.DataFrame([fit_run(*run) for run in runs])
    print(f"{2 * len(runs)} variational fits took {time.perf_counter() - start:.1f} s.\n")
    table = summarize_runs(results)
    print(f"Model comparison: the true model's wins in {options.runs} runs, and its mean gain in free energy")
    print(table[["wins", "advantage"]].round(1).to_string(), end="\n\n")
    print("Estimation: mean squared errors of the log parameters, and the coverage of 95% intervals")
    print(table.drop(columns=["wins", "advantage"]).to_string(float_format="{:.2g}".format))

    options.out.mkdir(parents=True, exist_ok=True)
    results.to_csv(options.out / "runs.csv", index=False)
    advantage_labels = {"advantage": "free energy of the true model minus the other's"}
    error_labels = {
        "perceptual_error": "log10 squared error, omega",
        "response_error": "log10 squared error, response",
    }
    plot_histograms(results, advantage_labels, log_scale=False).savefig(options.out / "comparison.png")
    plot_histograms(results, error_labels, log_scale=True).savefig(options.out / "errors.png")
    plot_recovered_beliefs(options.seed).savefig(options.out / "one_subject.png")
    print(f"\nThe figures are in {options.out}")


if __name__ == "__main__":
    main()
