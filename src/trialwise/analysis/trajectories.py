"""Summaries of trajectories. Each is computed per joint draw, which preserves correlations over trials.

Throughout, `paths` maps a parameter's name to its draws, with shape (draw, trial or 1).
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from trialwise.analysis.conditions import GroupingColumns, encode_condition_levels, iterate_condition_masks
from trialwise.analysis.draw_summaries import QuantityDraws
from trialwise.arrays import Array, Arrays
from trialwise.data.cells import format_values
from trialwise.data.expressions import evaluate_nullable_expression, find_column
from trialwise.data.trials import Trials
from trialwise.dynamics.core.covariates import build_covariate_table
from trialwise.dynamics.core.latent_path import LatentPath
from trialwise.errors import InputError
from trialwise.models.binding import BoundModel
from trialwise.results.posterior import Posterior


def _average_over_trials(path: Array, mask: Array) -> Array:
    """Average each draw over `mask`. A path is NaN where an unscored trial lacks a covariate."""
    if path.shape[1] == 1:
        return path[:, 0].astype(float)
    values = path[:, mask]
    values = values[:, ~np.isnan(values[0])]
    return values.mean(axis=1, dtype=float) if values.size else np.full(len(path), np.nan)


def compute_condition_means(trials: Trials, paths: Arrays, by: GroupingColumns) -> QuantityDraws:
    """Compute each path's mean at each level of the conditions `by`."""
    masks = list(iterate_condition_masks(trials, by))
    entries = (
        ((name, condition, level), _average_over_trials(path, mask))
        for name, path in paths.items()
        for condition, level, mask in masks
    )
    return QuantityDraws.from_entries(("parameter", "condition", "level"), entries)


def compute_condition_contrasts(trials: Trials, paths: Arrays, by: GroupingColumns) -> QuantityDraws:
    """Compute each path's mean at each level of `by` minus its mean at each earlier level."""
    means = compute_condition_means(trials, paths, by)
    entries = (
        ((name, condition, level, reference), means.values[:, level_index] - means.values[:, reference_index])
        for (name, condition), rows in means.keys.groupby(["parameter", "condition"], sort=False)
        for reference_index, reference in rows["level"].items()
        for level_index, level in rows["level"].items()
        if reference_index < level_index
    )
    return QuantityDraws.from_entries(("parameter", "condition", "level", "reference"), entries)


def _compute_default_jump_size(path: LatentPath) -> float:
    """Return half the distance between states, or half the SD of the distribution that jumps land on."""
    if path.space.state_count:
        return 0.5
    sd = float(np.ptp(path.space.landing.quantile([0.16, 0.84]))) / 2
    return sd / 2


def compute_jump_table(
    bound: BoundModel, posterior: Posterior, size: float | Mapping[str, float] | None = None
) -> pd.DataFrame:
    """Compute the posterior probability that each latent path jumped on entering each trial.

    Parameters
    ----------
    bound : BoundModel
    posterior : Posterior
    size : float or mapping of str to float, optional
        The minimum step that counts as a jump, in the path's units, for all paths or by name. By default the
        transition's own jumps count. If it has none, a change of state counts, or a step over half the SD of
        the path's landing distribution.

    Returns
    -------
    DataFrame
        Columns row, trial, parameter, size (NaN for the transition's own jumps) and probability.
    """
    if isinstance(size, Mapping):
        sizes = size
    else:
        sizes = {} if size is None else dict.fromkeys(bound.latent_paths, size)
    for name, value in sizes.items():
        if name not in bound.latent_paths:
            raise InputError(
                f"There is no random path {name!r}. The paths are {format_values(bound.latent_paths)}."
            )
        if not (isinstance(value, int | float | np.number) and value > 0):
            raise InputError(f"`size` must be a positive number, in the path's units; got {value!r}.")
    tables = []
    for name, latent_path in bound.latent_paths.items():
        jump_trajectory = posterior.trajectories.get(f"{name}[jump]")
        if name not in sizes and jump_trajectory is not None:
            min_step = np.nan
            probability = jump_trajectory.mean
        else:
            min_step = sizes[name] if name in sizes else _compute_default_jump_size(latent_path)
            draws = posterior.get_latent_path(name)
            probability = (np.abs(np.diff(draws, axis=1, prepend=draws[:, :1])) > min_step).mean(axis=0)
        columns = {"row": bound.trials["row"], "trial": bound.trials["trial"], "parameter": name}
        tables.append(pd.DataFrame(columns | {"size": min_step, "probability": probability}))
    empty_table = pd.DataFrame(columns=["row", "trial", "parameter", "size", "probability"])
    return pd.concat(tables or [empty_table], ignore_index=True)


def find_event_onsets(trials: Trials, event: str) -> Iterator[tuple[str, Array]]:
    """Yield (label, trial numbers): where the expression `event` is true, or its level changes."""
    table = build_covariate_table(trials)
    trial_numbers = trials["trial"]
    values = evaluate_nullable_expression(table, event)
    if find_column(table.columns, event) is None and pd.api.types.is_bool_dtype(values):
        yield event, trial_numbers[values.fillna(False).to_numpy(dtype=bool)]
        return
    codes, labels = encode_condition_levels(trials, event)
    trial_numbers, codes = trial_numbers[codes >= 0], codes[codes >= 0]
    switches = np.flatnonzero(np.diff(codes)) + 1
    for code, level in enumerate(labels):
        yield f"{event} → {level}", trial_numbers[switches[codes[switches] == code]]


def compute_event_aligned_means(
    trials: Trials, paths: Arrays, event: str, before: int, after: int, relative: bool
) -> QuantityDraws:
    """Average each path over events, at the offsets -`before` to `after`; 0 is the event's trial.

    If `relative`, each event's mean over the negative offsets is subtracted first.
    """
    trial_numbers = trials["trial"]
    offsets = np.arange(-before, after + 1)

    def iterate_entries() -> Iterator[tuple[tuple, Array]]:
        for event_label, onsets in find_event_onsets(trials, event):
            requested = onsets[:, None] + offsets
            indices = np.minimum(np.searchsorted(trial_numbers, requested), len(trial_numbers) - 1)
            for name, path in paths.items():
                path = np.broadcast_to(path, (len(path), len(trial_numbers)))
                is_present = (trial_numbers[indices] == requested) & ~np.isnan(path[0])[indices]
                baselines = np.zeros((len(path), len(onsets)))
                if relative:
                    is_present &= is_present[:, :before].any(axis=1, keepdims=True)
                    for column in range(before):
                        baselines += np.where(is_present[:, column], path[:, indices[:, column]], 0)
                    baselines /= np.maximum(is_present[:, :before].sum(axis=1), 1)
                for column in np.flatnonzero(is_present.any(axis=0)).tolist():
                    event_mask = is_present[:, column]
                    yield (
                        (name, event_label, offsets[column]),
                        (path[:, indices[event_mask, column]] - baselines[:, event_mask]).mean(axis=1),
                    )

    return QuantityDraws.from_entries(("parameter", "event", "offset"), iterate_entries())
