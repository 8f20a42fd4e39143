"""Figures 4 to 8 of Schumacher et al. (2025) from their data, and the same comparison under wider priors.

    python examples/schumacher_2025.py colour.csv --out schumacher

Figure 4 uses the bundled neural network, as the paper uses its own. Figures 5 to 8 use the grid engine.
The same command resumes an interrupted run. docs/schumacher-2025.md compares the results with the paper's.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import trialwise as tw
from trialwise.engines.neural.network import Network
from trialwise.engines.neural.simulator import TrainingSimulator
from trialwise.models.experimental_designs import build_plain_design
from trialwise.plots.sheet import Sheet, band, dot, label, line, shade
from trialwise.plots.style import FONT_SIZE, INK, colour
from trialwise.plots.validation import matrix, plot_confusion
from trialwise.validation import recovery
from trialwise.validation.network_evaluation import build_probability_table, simulate_model_probabilities

MODELS = ["random-walk", "mixture", "levy", "regime"]
# The paper's two participants, with the model that it draws for each.
EXAMPLE_PARTICIPANTS = {"11": "levy", "6": "mixture"}
CELL_EXPRESSION = "4 * speed_condition + difficulty"
FORECAST_COUNT = 68
WINDOW_LENGTH = 5
SPEED_COLOUR = "#FBF5CC"
# This makes the prior of the drift's step size as wide as trialwise's default one.
PRIOR_SCALE_FACTOR = 5
SEED = 1
# Data sets per model in Figure 4. Fitting one with the grid engine costs over 1,000 times as much.
NETWORK_DATASET_COUNT = 5_000
EXACT_DATASET_COUNT = 100
BATCH_SIZE = 250


def get_model_colour(model: str) -> str:
    return colour(MODELS.index(model))


def compute_mad(values: pd.Series) -> float:
    return (values - values.median()).abs().median()


def classify_simulations(dataset_count: int, trial_count: int, checkpoint_directory: Path) -> pd.DataFrame:
    """Return the bundled network's model probabilities for `dataset_count` simulations of each model."""
    network = Network.load()
    models = {name: tw.preset(name, as_published=True) for name in MODELS}
    simulator = TrainingSimulator(models, [build_plain_design(trial_count)], network.layout.time_scale)
    model_indices = [network.layout.models.index(name) for name in MODELS]
    checkpoint_directory.mkdir(parents=True, exist_ok=True)
    batches = []
    for start in range(0, dataset_count, BATCH_SIZE):
        size = min(BATCH_SIZE, dataset_count - start)
        path = checkpoint_directory / f"{network.digest}-{trial_count}-{start}-{size}.npy"
        if not path.exists():
            rng = np.random.default_rng([SEED, start])
            temporary_path = checkpoint_directory / "incomplete.npy"
            np.save(temporary_path, simulate_model_probabilities(network, simulator, trial_count, size, rng))
            temporary_path.replace(path)
        batches.append(np.load(path)[..., model_indices])
    return build_probability_table(MODELS, np.concatenate(batches, axis=1))


def write_model_recovery(evidence: pd.DataFrame, output_directory: Path, name: str) -> None:
    """Figure 4: the confusion matrix, and the calibration of the model probabilities in `evidence`."""
    confusion = recovery.tabulate_confusion(evidence, MODELS)
    errors = recovery.tabulate_calibration_error(evidence, MODELS)
    figure = plot_confusion(confusion, recovery.tabulate_reliability(evidence, MODELS), errors)
    figure.savefig(output_directory / f"{name}.png", dpi=150)
    save_and_print_table(confusion, output_directory / f"{name}.csv")
    save_and_print_table(errors, output_directory / f"{name}-calibration.csv")


def plot_model_comparison(study: tw.Study) -> tuple[Figure, pd.DataFrame]:
    """Figure 5: model probabilities and Bayes factors."""
    pivoted = study.evidence.pivot(index="subject", columns="model")
    probability, evidence = (pivoted[name][MODELS].astype(float) for name in ("probability", "log_evidence"))
    table = pd.DataFrame(
        {"best_for": probability.idxmax(axis=1).value_counts().reindex(MODELS, fill_value=0)}
    )
    table = table.assign(mean_probability=probability.mean(), median_probability=probability.median())
    mean = evidence.mean().to_numpy()
    factors = (mean[:, None] - mean) / np.log(10)
    sheet = Sheet("Figure 5. Comparison of the models", 1, 2, tall=3, bottom=0.9)
    left, right = sheet.panels[0]
    for k, model in enumerate(MODELS):
        left.vlines(k, *probability[model].quantile([0.125, 0.875]), color=get_model_colour(model))
        left.plot(k, table["mean_probability"][model], "o", color=get_model_colour(model))
        left.plot(k + 0.12, table["median_probability"][model], "*", color=get_model_colour(model), ms=9)
    left.set(xticks=range(len(MODELS)), xticklabels=MODELS, xlim=(-0.5, 3.5), ylim=(-0.03, 1.03))
    left.set_yticks([0, 0.25, 0.5, 0.75, 1])
    label(left, y="model probability")
    max_factor = np.abs(factors).max()
    matrix(right, factors, MODELS, "{:.1f}", "PuOr", (-max_factor, max_factor))
    right.set_title("mean log10 Bayes factor of row over column", size=FONT_SIZE)
    sheet.key([dot("mean"), dot("median", marker="*", ms=9), line("middle 75% of participants", INK)])
    factor_table = pd.DataFrame(factors, MODELS, [f"log10_bf_over_{model}" for model in MODELS])
    return sheet.figure, table.join(factor_table).rename_axis("model").reset_index()


def plot_cell_medians(study: tw.Study) -> tuple[Figure, pd.DataFrame]:
    """Figure 6: re-simulated responses and estimated parameters in each cell of the design."""
    tables: list[pd.DataFrame] = []
    for model in MODELS:
        check = study.check_conditions(CELL_EXPRESSION, model=model, draws=500).table
        check = check[check["statistic"].isin(["q50", "mean"])]
        if not tables:
            tables.append(check.assign(value=check["observed"], model="data"))
        tables.append(check.assign(value=check["median"]))
        means = study.path_means(CELL_EXPRESSION, model=model).table
        tables.append(means.assign(measure=means["parameter"], value=means["median"]))
    table = pd.concat(tables)
    speed, table["difficulty"] = np.divmod(table["level"].astype(int), 4)
    table["instruction"] = np.where(speed, "speed", "accuracy")
    cells = table.groupby(["measure", "instruction", "difficulty", "model"])["value"]
    table = cells.agg(median="median", mad=compute_mad).reset_index()
    measures = ["rt", "correct", "drift", "threshold"]
    sources = ["data", *MODELS]
    sheet = Sheet("Figure 6. Medians and MADs over participants", len(measures), 2, tall=1.5, gap=0.3)
    for panels, measure in zip(sheet.panels, measures, strict=True):
        panels[1].sharey(panels[0])
        for axes, instruction in zip(panels, ("accuracy", "speed"), strict=True):
            panel_table = table[(table["measure"] == measure) & (table["instruction"] == instruction)]
            for source, rows in panel_table.groupby("model"):
                x = rows["difficulty"] + 0.13 * (sources.index(source) - 2)
                marker_colour = INK if source == "data" else get_model_colour(source)
                axes.errorbar(x, rows["median"], rows["mad"], fmt="o", color=marker_colour, ms=4, lw=1)
            axes.set(xticks=range(4), xlim=(-0.5, 3.5))
            x_label = f"difficulty, under {instruction} instructions"
            label(axes, x_label if measure == measures[-1] else "", measure)
    sheet.key([dot("data"), *(dot(model, get_model_colour(model)) for model in MODELS)])
    return sheet.figure, table


def shade_speed_blocks(axes: Axes, trials: tw.Trials) -> None:
    speed = trials.table["speed_condition"] == 1
    axes.fill_between(
        trials["trial"], speed, step="mid", color=SPEED_COLOUR, lw=0, transform=axes.get_xaxis_transform()
    )
    axes.margins(x=0)


def compute_moving_average(values: pd.Series | pd.DataFrame) -> pd.Series | pd.DataFrame:
    return values.rolling(WINDOW_LENGTH, min_periods=1, center=True).mean()


def plot_forecasts(fits: list[tw.Fit]) -> tuple[Figure, pd.DataFrame]:
    """Figure 7: response times, re-simulated, and for the last trials forecast one step ahead."""
    sheet = Sheet(
        f"Figure 7. Response times, as moving averages of {WINDOW_LENGTH}", len(fits), 1, gap=0.8, wide=True
    )
    scores = []
    for (axes,), fit in zip(sheet.panels, fits, strict=True):
        simulated = fit.check_series(1, draws=250).table.query("measure == 'rt'").set_index("trial")
        forecast = fit.forecast(FORECAST_COUNT)
        predicted = forecast.table.set_index("trial").rename(columns=lambda name: name.removeprefix("rt_"))
        shade_speed_blocks(axes, fit.trials)
        for rows, line_colour in (
            (simulated.drop(predicted.index, errors="ignore"), colour(0)),
            (predicted, colour(1)),
        ):
            rows = compute_moving_average(rows[["median", "q05", "q95"]])
            shade(axes, rows.index, rows["q05"], rows["q95"], line_colour)
            axes.plot(rows["median"], color=line_colour, lw=1.1, zorder=3)
        axes.plot(compute_moving_average(simulated["observed"]), color=INK, lw=0.7)
        label(axes, f"trial of participant {fit.subject} ({fit.name})", "rt")
        scores.append(forecast.scores)
    key = [line("data", INK), line("median re-simulation"), line("median forecast", colour(1))]
    sheet.key([*key, band("90% of single trials"), line("speed instructions", SPEED_COLOUR, lw=7)])
    return sheet.figure, pd.concat(scores)


def plot_paths(fits: list[tw.Fit]) -> Figure:
    """Figure 8: the paths, and the manipulations, which the models do not contain."""
    sheet = Sheet("Figure 8. Posterior medians and 50% intervals", 3, len(fits), tall=1.6, gap=0.3)
    for column, fit in enumerate(fits):
        trial = fit.trials["trial"]
        paths = fit.trajectories
        x_label = f"trial of participant {fit.subject} ({fit.name})"
        for panels, name in zip(sheet.panels, ("drift", "threshold", "nondecision"), strict=True):
            axes = panels[column]
            path = paths[paths["parameter"] == name]
            shade_speed_blocks(axes, fit.trials)
            shade(axes, trial, path["q25"], path["q75"], get_model_colour(fit.name), 0.35)
            axes.plot(trial, path["median"], color=get_model_colour(fit.name), lw=1)
            label(axes, x_label if name == "nondecision" else "", name)
        sheet.panels[0][column].step(trial, 6 - 2 * fit.trials.table["difficulty"], INK, where="mid", lw=0.6)
    sheet.key([line("ease, from 0 (hardest) to 6", INK), line("speed instructions", SPEED_COLOUR, lw=7)])
    return sheet.figure


def tabulate_effects(study: tw.Study) -> pd.DataFrame:
    """Return the effects of the manipulations under each participant's best model."""
    contrasts = study.path_contrasts("speed_condition").table
    table = -contrasts.pivot(index="subject", columns="parameter", values="mean")
    table = table.add_suffix("_accuracy_less_speed").rename_axis(columns=None)
    for fit in study.chosen():
        drift = pd.Series(fit.posterior.trajectories["drift"].mean)
        table.loc[fit.subject, "drift_with_difficulty"] = drift.corr(
            fit.trials.table["difficulty"], "spearman"
        )
    return table.loc[study.subjects].reset_index()


def save_and_print_table(table: pd.DataFrame, path: Path) -> None:
    table.to_csv(path, index=False)
    text = table.to_string(index=False, max_rows=20, float_format="{:.3f}".format)
    print(f"\n{path.name}\n{text}", flush=True)


def write_figures(study: tw.Study, output_directory: Path) -> None:
    fits = [study[subject, model] for subject, model in EXAMPLE_PARTICIPANTS.items()]
    figures = {5: plot_model_comparison(study), 6: plot_cell_medians(study), 7: plot_forecasts(fits)}
    for number, (figure, table) in figures.items():
        figure.savefig(output_directory / f"figure-{number}.png", dpi=150)
        save_and_print_table(table, output_directory / f"figure-{number}.csv")
    plot_paths(fits).savefig(output_directory / "figure-8.png", dpi=150)
    save_and_print_table(tabulate_effects(study), output_directory / "effects.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the authors' file of trials")
    parser.add_argument("--out", type=Path, default=Path("schumacher"))
    parser.add_argument(
        "--datasets", type=int, default=NETWORK_DATASET_COUNT, help="simulated from each model, for Figure 4"
    )
    parser.add_argument(
        "--exact-datasets",
        type=int,
        nargs="?",
        const=EXACT_DATASET_COUNT,
        help=f"also draw Figure 4 with the grid engine, from this many ({EXACT_DATASET_COUNT}) of each model",
    )
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    options = parser.parse_args()
    if options.datasets < 1:
        parser.error(f"--datasets must be at least 1; got {options.datasets}")
    output_directory = options.out
    fit_options: dict[str, Any] = {"as_published": True, "seed": SEED, "jobs": options.jobs}

    conditions = ["speed_condition", "difficulty"]
    trials = tw.read(
        options.data, subject="id", rt="rt", correct="correct", condition=conditions, where="tutorial == 0"
    )
    trial_count = len(trials) // len(trials.subjects)
    evidence = classify_simulations(options.datasets, trial_count, output_directory / "simulations")
    write_model_recovery(evidence, output_directory, "figure-4")

    study = tw.fit(
        trials,
        MODELS,
        out=output_directory / "study",
        interval=0.5,
        pictures=False,
        shuffle=False,
        report=False,
        **fit_options,
    )
    print(study)
    write_figures(study, output_directory)

    sensitivity = tw.sensitivity(study, PRIOR_SCALE_FACTOR, "sigma", jobs=options.jobs)
    sensitivity.save(output_directory)
    print(f"\n{sensitivity!r}\n\n{sensitivity.ranking.to_string(index=False)}", flush=True)

    if options.exact_datasets:
        validation = tw.validate(
            MODELS, options.exact_datasets, trial_count, out=output_directory / "validation", **fit_options
        )
        write_model_recovery(validation.evidence, output_directory, "figure-4-exact")
    print(f"\nThe figures are in {output_directory}")


if __name__ == "__main__":
    try:
        main()
    except tw.InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
