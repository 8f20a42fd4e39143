"""Time each feature on one simulated subject and one core, from Python and from the command line.

    python benchmarks/features.py [--trials 100 800 8000] [--cold] [KEYWORD ...]

Prints a Markdown table. With KEYWORDs, only the rows whose name contains one of them.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from timing import TRIALWISE, time_command

import trialwise as tw

SERIAL_OPTIONS: dict[str, Any] = {"jobs": 1, "progress": False}
RANDOM_WALK_SUBJECT = tw.Model(
    tw.Diffusion(),
    drift=tw.RandomWalk(0.15, start=2.0, bounds=(0.3, 4.5)),
    threshold=tw.RandomWalk(0.04, start=1.5, bounds=(0.9, 2.4)),
    nondecision=tw.RandomWalk(0.003, start=0.3, bounds=(0.2, 0.45)),
)
# These presets need their own design, so each is fitted to its own simulation.
TRUE_VALUES: dict[str, dict[str, float]] = {
    "rl-diffusion": {"threshold": 1.5, "nondecision": 0.3},
    "observer-diffusion": {"threshold": 1.5, "nondecision": 0.3},
    "observer-dynamic": {},
    "rl-softmax": {},
    "hgf": {},
    "dmc": {"threshold": 1.2, "nondecision": 0.3},
    "spotlight": {"threshold": 1.2, "nondecision": 0.3},
    "psytrack": {},
    "glm-hmm-2": {},
}

type Simulator = Callable[[int], pd.DataFrame]


@dataclass(frozen=True)
class Case:
    """One row of the table. `run` is the Python call; `subcommand` and `flags` are its command line."""

    name: str
    run: Callable[[tw.Trials], object]
    subcommand: str
    flags: list[str]
    simulate: Simulator


def simulate_random_walks(trial_count: int, rt_factor: float = 1) -> pd.DataFrame:
    table = tw.simulate(RANDOM_WALK_SUBJECT, trials=trial_count, seed=trial_count)
    return table[["subject", "rt", "correct"]].assign(rt=rt_factor * table["rt"])


def simulate_preset(model: str, trial_count: int) -> pd.DataFrame:
    return tw.simulate(model, trials=trial_count, values=TRUE_VALUES[model], seed=trial_count)


def format_flag(name: str, value: object) -> str:
    flag = f"--{name.replace('_', '-')}"
    return flag if value is True else f"{flag}={value}"


def build_fit_case(
    model: str, suffix: str = "", simulate: Simulator = simulate_random_walks, **options: Any
) -> Case:
    flags = [format_flag(name, value) for name, value in options.items()]
    flags += ["--model", model, "--out=out", "--jobs=1", "--no-shuffle", "--no-report", "--no-pictures"]
    run = partial(tw.fit, models=model, **options, **SERIAL_OPTIONS)
    return Case(f"`{model}`{suffix}", run, "fit", flags, simulate)


def fit_with_all_outputs(trials: tw.Trials) -> None:
    with tempfile.TemporaryDirectory() as output_directory:
        tw.fit(trials, "levy", forecast=20, out=output_directory, **SERIAL_OPTIONS)


def iterate_cases() -> Iterator[Case]:
    yield Case("reading, or `check`", len, "check", [], simulate_random_walks)
    races = ("lba", "racing-diffusion", "lognormal-race")
    for model in ("stationary", "trend", "variability", "collapsing", *races, "two-state", "binned"):
        yield build_fit_case(model)
    for model in TRUE_VALUES:
        yield build_fit_case(model, simulate=partial(simulate_preset, model))
    for model in ("random-walk", "mixture", "regime", "levy"):
        yield build_fit_case(model)
    yield build_fit_case("levy", ", as published", as_published=True)
    yield build_fit_case("levy", ", 8 times as slow a task", partial(simulate_random_walks, rt_factor=8))
    yield build_fit_case("levy", ", neural", as_published=True, engine="neural")
    yield build_fit_case("random-walk", ", particles", engine="particle", accuracy=0.5)
    flags = ["--model=levy", "--forecast=20", "--out=out", "--jobs=1"]
    name = "`levy` with shuffling, forecasts and report"
    yield Case(name, fit_with_all_outputs, "fit", flags, simulate_random_walks)


def read_simulated_table(table: pd.DataFrame) -> tw.Trials:
    columns = table.attrs["columns"]
    return tw.read(table, **{role: names if len(names) > 1 else names[0] for role, names in columns.items()})


def time_python_call(case: Case, trial_count: int) -> str:
    table = case.simulate(trial_count)
    start = time.perf_counter()
    try:
        case.run(read_simulated_table(table))
    except tw.InputError:
        return "refused"
    return f"{time.perf_counter() - start:.2f}"


def time_command_line(case: Case, trial_count: int, cold_cache: bool) -> str:
    table = case.simulate(trial_count)
    column_flags = [f"--{role}={name}" for role, names in table.attrs["columns"].items() for name in names]
    with tempfile.TemporaryDirectory() as directory:
        data_file = Path(directory, "trials.csv")
        table.to_csv(data_file, index=False)
        command = [TRIALWISE, case.subcommand, data_file, *column_flags, *case.flags]
        seconds, _ = time_command(*command, cold_cache=cold_cache)
    return f"{seconds:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("keywords", nargs="*", metavar="KEYWORD")
    parser.add_argument("--trials", type=int, nargs="+", default=[100, 800, 8000])
    parser.add_argument("--command", type=int, default=800, help="trials for the command line")
    parser.add_argument("--cold", action="store_true", help="also run the command with nothing compiled")
    options = parser.parse_args()
    headers = ["Work", *(f"Python, {count:,} trials" for count in options.trials)]
    headers.append(f"Command, {options.command:,}")
    if options.cold:
        headers.append("The same, cold")
    print(f"| {' | '.join(headers)} |\n|{'---|' * len(headers)}")
    for case in iterate_cases():
        if options.keywords and not any(keyword in case.name for keyword in options.keywords):
            continue
        case.run(read_simulated_table(case.simulate(60)))  # loads the compiled kernels
        cells = [time_python_call(case, count) for count in options.trials]
        cells.append(time_command_line(case, options.command, cold_cache=False))
        if options.cold:
            cells.append(time_command_line(case, options.command, cold_cache=True))
        print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
