"""`predict` of a Fit and of a Study: reading the design, and assigning its rows to subjects."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trialwise._arguments import validate_integer
from trialwise.analysis.prediction import predict_design
from trialwise.data import limits
from trialwise.data.cells import convert_to_floats, format_cell, format_values
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models.experimental_designs import read_design
from trialwise.seeding import derive_rng
from trialwise.study.check_result import add_subject_and_model_columns
from trialwise.study.stored_fit import StoredFit

DEFAULT_PREDICTION_DRAWS = 100
_NAMED_ROLES = ("cue", "congruent", "session", "deadline")


def predict_trials(
    fits: Iterable[StoredFit], subjects: list[str], design: Any, draws: int, seed: int
) -> pd.DataFrame:
    """Return the table that `Study.predict` describes, for one fit of each of `subjects`."""
    draws = validate_integer("draws", draws, 1, limits.MAX_ROWS)
    seed = validate_integer("seed", seed, 0, 2**64)
    designs: dict[str, Trials] = {}
    tables = []
    for fit in fits:
        if design is not None and not designs:
            designs = _assign_designs(_read_design_like(design, fit.summary.trials), subjects)
        if designs and fit.subject not in designs:
            continue
        subject_design = (
            _apply_trial_numbers(designs[fit.subject], fit.summary.trials) if designs else fit.trials
        )
        row_count = sum(map(len, designs.values())) or len(subjects) * len(subject_design)
        if draws * row_count > limits.MAX_ROWS:
            raise InputError(f"The table would exceed {limits.MAX_ROWS:,} rows. Request fewer `draws`.")
        rng = derive_rng(seed, fit.subject, fit.name, "prediction")
        table = predict_design(fit.bound, fit.latents, subject_design, draws, rng)
        tables.append(add_subject_and_model_columns(table, fit.subject, fit.name))
    if not tables:
        raise InputError("No subject in `design` has a fit; see study.failures.")
    return pd.concat(tables, ignore_index=True)


def _read_design_like(design: Any, fitted: Trials) -> Trials:
    """Read `design`. A column has a role if it bears the role's name, or had it in the `fitted` trials."""
    if isinstance(design, Trials):
        return design
    columns = read_design(design, stimulus="").table.columns
    roles: dict[str, Any] = {role: role for role in _NAMED_ROLES if role in columns and role in fitted}
    trials = read_design(design, stimulus="", option=fitted.options, reward=fitted.rewards, **roles)
    if "stimulus" not in columns or "stimulus" not in fitted:
        return trials
    # The reader would refuse a design with one stimulus.
    codes, levels = pd.factorize(trials.table["stimulus"].map(format_cell, "ignore"))
    frame = trials.frame.assign(stimulus=np.where(codes < 0, np.nan, codes))
    return replace(trials, frame=frame, coding=replace(trials.coding, levels=tuple(levels)))


def _apply_trial_numbers(design: Trials, fitted: Trials) -> Trials:
    """Number one subject's `design` by its column "trial", if that counts upward as the fitted data's did."""
    if "trial" not in design.table:
        return design
    offsets = np.zeros(1)
    if "trial" in fitted.table:  # `read` renumbers from 1
        offsets = np.unique(convert_to_floats(fitted.table["trial"]) - fitted["trial"])
    numbers = convert_to_floats(design.table["trial"]) - offsets[0]
    is_increasing = (np.diff(numbers, prepend=0) > 0).all() and (numbers % 1 == 0).all()
    if len(offsets) > 1 or not is_increasing:
        return design
    if numbers[-1] > limits.MAX_TRIALS:
        raise InputError(f"`design` has the trial {numbers[-1]:g}, and the limit is {limits.MAX_TRIALS:,}.")
    return replace(design, frame=design.frame.assign(trial=numbers.astype(int)))


def _assign_designs(design: Trials, subjects: list[str]) -> dict[str, Trials]:
    """Give each subject their own rows of `design`, or all of them if it describes one unknown subject."""
    by_subject = dict(design.by_subject())
    has_own_rows = [subject for subject in subjects if subject in by_subject]
    if len(by_subject) == 1 and not (has_own_rows and _names_subjects(design)):
        return dict.fromkeys(subjects, design)
    if not has_own_rows:
        raise InputError(
            f"`design` has the subjects {format_values(design.subjects)}, and the fits are of "
            f"{format_values(subjects)}. Use those names, or omit the column of subjects."
        )
    return {subject: by_subject[subject] for subject in has_own_rows}


def _names_subjects(design: Trials) -> bool:
    return any(str(name).casefold() == "subject" for name in design.table)
