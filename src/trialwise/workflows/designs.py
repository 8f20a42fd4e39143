"""The `design` argument of `simulate`, `validate`, `train` and `estimate_power`."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from trialwise._arguments import validate_integer
from trialwise.data import limits
from trialwise.data.trials import Trials
from trialwise.errors import InputError
from trialwise.models.experimental_designs import (
    DESIGN_BUILDERS,
    apply_design_coding,
    build_simplest_design,
    convert_to_design,
    read_design,
)
from trialwise.models.model import Model


def resolve_designs(
    models: list[Model],
    design: Any,
    trial_count: int | None,
    rng: np.random.Generator,
    *,
    built_in_length: int | None = None,
) -> list[Trials]:
    """Return one design for each subject of `design`.

    Parameters
    ----------
    models : list of Model
        They select the built-in design if `design` is None.
    design : Trials, path, DataFrame, str or None
        As for `simulate`.
    trial_count : int or None
        The length to truncate or repeat each design to. Built-in designs require it.
    rng : numpy.random.Generator
        Randomises a built-in design.
    built_in_length : int, optional
        The length of a built-in design if `trial_count` is None, which leaves other designs as they are.

    Returns
    -------
    list of Trials
        Without outcomes.
    """
    if trial_count is not None:
        trial_count = validate_integer("trials", trial_count, 1, limits.MAX_TRIALS)
    is_built_in = isinstance(design, str) and design in DESIGN_BUILDERS and not Path(design).is_file()
    if design is not None and not is_built_in:
        design = design if isinstance(design, Trials) else read_design(design)
        if design.coding.kind == "none":
            design = apply_design_coding(design, models)
        return [convert_to_design(trials, trial_count) for _, trials in design.by_subject()]
    if (trial_count := trial_count or built_in_length) is None:
        raise InputError("Give the number of trials to simulate as `trials`, or a file as `design`.")
    if is_built_in:
        return [apply_design_coding(DESIGN_BUILDERS[design](trial_count, rng), models)]
    return [build_simplest_design(models, trial_count, rng)]


def list_design_paths(design: Any) -> list[str]:
    """Return the files that `design` was or will be read from, which no output may replace."""
    if isinstance(design, Trials):
        return list(design.source_paths)
    sources = design if isinstance(design, list | tuple) else [design]
    return [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
