"""Fixed-seed results of every engine, to show that a refactoring changes no number.

    python benchmarks/fixed_seed.py before.json    # records the results if the file is missing
    python benchmarks/fixed_seed.py before.json    # and otherwise compares with them

Rounding differs between processors, so both runs need the same machine, and this is no test.
"""

import hashlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

import trialwise as tw


def simulate_trials(model: Any, subjects: int = 1, **options: Any) -> tw.Trials:
    table = tw.simulate(model, subjects, 60, seed=1, **options)
    columns = table.attrs["columns"].items()
    return tw.read(table, **{name: values if len(values) > 1 else values[0] for name, values in columns})


def iterate_results() -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield a name and a table for each result."""
    plain = simulate_trials("random-walk")
    bandit = simulate_trials("rl-diffusion")
    missed = tw.simulate("stationary", 1, 60, seed=2)[["rt", "correct"]].assign(x=[0, 1, 2] * 20)
    missed.loc[::15, ["rt", "correct"]] = None
    learning_path = tw.preset("rl-diffusion").replace(
        drift=tw.ScaledValue(tw.DeltaRule(rate=tw.RandomWalk(0.02)))
    )
    cases: dict[str, tuple[tw.Trials, Any, dict[str, Any]]] = {
        "laplace": (plain, "stationary", {"forecast": 5}),
        "regression": (tw.read(missed), "stationary", {"formulas": "drift ~ C(x)"}),
        "learner": (bandit, "rl-diffusion", {"forecast": 5}),
        "cues": (
            simulate_trials("observer-dynamic", design="cue-outcome"),
            "observer-dynamic",
            {"as_published": True},
        ),
        "hidden states": (simulate_trials("two-state"), "two-state", {"accuracy": 1}),
        "grid": (plain, "mixture", {"forecast": 5}),
        "particle": (plain, "random-walk", {"engine": "particle", "accuracy": 1}),
        "particle with a learner": (bandit, learning_path, {"accuracy": 1}),
        "neural": (plain, "random-walk", {"engine": "neural", "as_published": True}),
        "pooled": (simulate_trials("stationary", 3), "stationary", {"pool": True}),
    }
    for name, (trials, model, options) in cases.items():
        study = tw.fit(trials, model, draws=50, jobs=1, progress=False, **options)
        yield f"{name}: data", trials.frame.select_dtypes("float")
        yield f"{name}: evidence", study.evidence[["log_evidence", "error", "probability"]]
        yield f"{name}: trajectories", study.trajectories.select_dtypes("float")
        if "forecast" in options:
            yield f"{name}: forecast", study.forecast(5, jobs=1, progress=False).table.select_dtypes("float")
        if "pool" in options:
            yield f"{name}: population", study.population.select_dtypes("float")


def main(results_file: Path) -> None:
    digests = {
        name: hashlib.sha256(table.to_numpy(dtype=float).tobytes()).hexdigest()
        for name, table in iterate_results()
    }
    if not results_file.exists():
        results_file.write_text(json.dumps(digests, indent=1))
        print(f"Recorded {len(digests)} results.")
        return
    expected = json.loads(results_file.read_text())
    changed = [name for name, digest in expected.items() if digests[name] != digest]
    if changed:
        sys.exit(f"Changed: {', '.join(changed)}")
    print(f"All {len(digests)} results are identical.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
