"""Time fits of the races, with constant parameters and with paths, in CPU seconds on one core.

    python benchmarks/races.py [KEYWORD ...]

With KEYWORDs, only the rows whose name contains one of them.
"""

import sys

from timing import time_call

import trialwise as tw

TRUE_VALUES = {
    "lba": {"rate_correct": 3, "rate_error": 1, "threshold": 0.7, "start_range": 0.6},
    "racing-diffusion": {"rate_correct": 3, "rate_error": 1, "threshold": 1.1},
    "lognormal-race": {"location_correct": -1.2, "location_error": -0.4, "spread": 0.5},
}
STEP_SD = 0.01
# A preset, the parameters that follow a random walk, and the number of trials.
CASES = [
    *((preset, (), 1000) for preset in TRUE_VALUES),
    ("lba", ("threshold",), 800),
    ("racing-diffusion", ("threshold",), 800),
    ("lognormal-race", ("location_correct",), 800),
    ("lba", ("rate_correct", "threshold"), 800),
]


def time_fit(preset: str, path_names: tuple[str, ...], trial_count: int) -> str:
    values = TRUE_VALUES[preset] | {"nondecision": 0.25}
    true_paths = {name: tw.RandomWalk(STEP_SD, start=values[name]) for name in path_names}
    table = tw.simulate(tw.preset(preset).replace(**values | true_paths), trials=trial_count, seed=0)
    model = tw.preset(preset).replace(**dict.fromkeys(path_names, tw.RandomWalk()))
    tw.fit(table.head(20), model, jobs=1, progress=False, accuracy=1)  # loads the compiled kernels
    study, seconds = time_call(tw.fit, table, model, jobs=1, progress=False)
    row = study.evidence.iloc[0]
    return f"{seconds:.2f} s | {row['engine']} | {row['log_evidence']:.2f} ± {row['error']:.2f}"


if __name__ == "__main__":
    for preset, path_names, trial_count in CASES:
        name = f"{preset}, {trial_count} trials, walks on {' and '.join(path_names) or 'nothing'}"
        if any(keyword in name for keyword in sys.argv[1:] or [""]):
            print(f"| {name} | {time_fit(preset, path_names, trial_count)} |", flush=True)
