"""The cases of the accuracy check: real subjects from the public data sets, and simulated hard ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import trialwise as tw

STROOP_COLUMNS = {"subject": "subject", "rt": "rt", "correct": "correct", "where": "session == 1"}
BANDIT_COLUMNS = {"option": ["cor_option", "inc_option"], "reward": ["f_cor", "f_inc"]}
# Each data set's file, and the arguments of `tw.read`.
DATA_SETS: dict[str, tuple[str, dict[str, Any]]] = {
    "bandit": ("bandit.csv", {"subject": "participant", "correct": "accuracy", **BANDIT_COLUMNS}),
    "cavanagh": ("cavanagh.csv", {}),
    "colour": ("colour.csv", {"subject": "id"}),
    "forstmann": ("forstmann.rda", {"subject": "subjects", "correct": "S == R"}),
    "lexical": ("lexical.csv", {"subject": "id", "correct": "acc", "where": "session == 1"}),
    "phase": ("phase_transition", {"correct": "accumulator == 1"}),
    "prevalence": (
        "prevalence.csv",
        {"subject": "sub", "stimulus": "target", "correct": "not error", "where": "tno <= 600"},
    ),
    "stroop": ("stroop_retest.csv", STROOP_COLUMNS),
}
FORMULAS = {
    "bandit": ("drift ~ times_seen", "threshold ~ trial_block"),
    "cavanagh": ("drift ~ C(stim)", "threshold ~ theta"),
    "colour": ("drift ~ difficulty", "threshold ~ speed_condition", "nondecision ~ speed_condition"),
    "forstmann": ("drift ~ E", "threshold ~ E"),
    "lexical": ("drift ~ C(stim_type)",),
    "phase": ("drift ~ pacc", "threshold ~ pacc", "nondecision ~ pacc"),
    "stroop": ("drift ~ C(condition)", "nondecision ~ C(condition)"),
}
GENERAL_DATA_SETS = tuple(FORMULAS)
# For each model: the data sets, and how many subjects of each. Costly models get fewer.
SAMPLING_PLAN: dict[str, tuple[tuple[str, ...], int]] = {
    "stationary": (GENERAL_DATA_SETS, 15),
    "regression": (GENERAL_DATA_SETS, 15),
    "trend": (GENERAL_DATA_SETS, 10),
    "two-state": (GENERAL_DATA_SETS, 7),
    "binned": (GENERAL_DATA_SETS, 2),
    "variability": (("cavanagh", "bandit", "phase", "forstmann"), 2),
    "random-walk": (GENERAL_DATA_SETS, 1),
    "mixture": (GENERAL_DATA_SETS, 1),
    "levy": (GENERAL_DATA_SETS, 1),
    "regime": (GENERAL_DATA_SETS, 2),
    "threshold-walk": (("cavanagh", "bandit", "forstmann"), 2),
    "rl-diffusion": (("bandit",), 20),
    "rl-softmax": (("bandit",), 12),
    "observer-static": (("prevalence",), 8),
    "observer-dynamic": (("prevalence",), 8),
    "observer-volatile": (("prevalence",), 8),
    "observer-diffusion": (("prevalence",), 8),
    "random-walk-design": (("cavanagh", "colour", "forstmann", "stroop"), 1),
    "mixture-design": (("bandit", "colour", "lexical", "stroop"), 1),
    "levy-design": (("cavanagh", "colour", "forstmann", "lexical"), 1),
}
# The particle engine's cases are also grid cases, which then are its independent reference.
PATH_MODELS = ("random-walk", "mixture", "levy", "regime")
PARTICLE_MODELS = {"cavanagh": PATH_MODELS, "bandit": PATH_MODELS, "phase": ("mixture", "levy")}
SIMULATED_MODELS = {
    "alternating": ("two-state",),
    "fast-cluster": ("stationary", "trend", "threshold-walk"),
    "prior-trend": ("trend", "stationary"),
    "prior-two-state": ("two-state", "stationary"),
    "constant": ("two-state", "trend"),
}
SIMULATED_SUBJECT_COUNT = 4
SIMULATED_TRIAL_COUNT = 300


@dataclass(frozen=True)
class Case:
    """One model on one subject, who is number `subject_index` in `data_set`."""

    data_set: str
    subject_index: int
    model: str
    engine: str = "auto"


def list_cases(offset: int = 0) -> Iterator[Case]:
    """All cases. Each model starts at another subject; `offset` shifts them all, to get unseen cases."""
    for model_index, (model, (data_sets, subject_count)) in enumerate(SAMPLING_PLAN.items()):
        for data_set in data_sets:
            first_index = offset + 5 * model_index
            yield from (Case(data_set, first_index + k, model) for k in range(subject_count))
            if model in PARTICLE_MODELS.get(data_set, ()):
                yield Case(data_set, first_index, model, "particle")
    for data_set, models in SIMULATED_MODELS.items():
        yield from (
            Case(data_set, offset + k, model) for model in models for k in range(SIMULATED_SUBJECT_COUNT)
        )


def build_model(case: Case) -> tw.Model:
    if case.model == "regression":
        return tw.with_formulas(tw.preset("stationary"), FORMULAS[case.data_set])
    if case.model.endswith("-design"):
        return tw.with_formulas(tw.preset(case.model.removesuffix("-design")), FORMULAS[case.data_set])
    if case.model == "threshold-walk":
        return tw.Model(tw.Diffusion(), threshold=tw.RandomWalk())
    return tw.preset(case.model)


def load_trials(case: Case, data_directory: Path) -> tw.Trials:
    if case.data_set in SIMULATED_MODELS:
        return tw.read(simulate_hard_case(case.data_set, case.subject_index))
    subjects = _read_subjects(case.data_set, data_directory)
    return subjects[case.subject_index % len(subjects)]


@cache
def _read_subjects(data_set: str, data_directory: Path) -> list[tw.Trials]:
    name, arguments = DATA_SETS[data_set]
    return [trials for _, trials in tw.read(data_directory / name, **arguments).by_subject()]


def simulate_hard_case(kind: str, seed: int) -> pd.DataFrame:
    """A table whose posterior has several modes or a funnel under the models of `SIMULATED_MODELS`."""
    rng = np.random.default_rng(seed)

    def simulate_table(model: str, **values: float) -> pd.DataFrame:
        table = tw.simulate(model, trials=SIMULATED_TRIAL_COUNT, values=values, seed=int(rng.integers(2**32)))
        return table[["rt", "correct"]].assign(subject=f"{kind}-{seed}")

    if kind.startswith("prior-"):
        return simulate_table(kind.removeprefix("prior-"))
    table = simulate_table("stationary", drift=1.5, threshold=1.3, nondecision=0.35)
    if kind == "alternating":
        other = simulate_table("stationary", drift=2.5, threshold=rng.uniform(1, 2), nondecision=0.55)
        in_other = np.cumsum(rng.random(SIMULATED_TRIAL_COUNT) < rng.uniform(0.7, 1)) % 2 == 1
        table.loc[in_other] = other.loc[in_other]
    if kind == "fast-cluster":
        # A few responses just before the non-decision time either set it or are lapses.
        rows = rng.choice(SIMULATED_TRIAL_COUNT, rng.integers(2, 9), replace=False)
        table.loc[rows, "rt"] = rng.uniform(0.27, 0.35, len(rows))
    return table
