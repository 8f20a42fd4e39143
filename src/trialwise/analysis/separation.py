"""The flag for choices that a linear combination of the regressors predicts without error."""

from collections.abc import Iterator

import numpy as np
import scipy

from trialwise.arrays import Array
from trialwise.models.binding import BoundModel
from trialwise.results.flags import Flag

# Fewer trials are often separated by chance, as in a rare condition.
MIN_SEPARATED_TRIALS = 10
# If this many trials have full rank and are not separable, neither are all trials.
SCREENING_TRIAL_COUNT = 400
# A smaller margin, on columns of unit size, is the solver's tolerance.
_MIN_MARGIN = 1e-6


def flag_separable_choices(bound: BoundModel) -> Iterator[Flag]:
    """Flag complete or quasi-complete separation, under which the likelihood has no finite maximum."""
    observation = bound.model.observation
    responses = observation.outcomes(bound.trials).get("response")
    names = [
        name
        for name, column in bound.design_columns.items()
        if column.kind == "regressor" and not getattr(bound.static_parameters.get(name), "penalty", None)
    ]
    if observation.timed or responses is None or observation.responses(bound.trials) != 2 or not names:
        return
    observed = bound.likelihood.observed
    signs = 2 * responses[observed] - 1
    if not np.ptp(signs):
        return  # `one-response` covers it
    matrix = np.column_stack([bound.design[name][observed] for name in names])
    rows = signs[:, None] * matrix / np.maximum(np.abs(matrix).max(axis=0), np.finfo(float).tiny)
    subset = rows[:: max(len(rows) // SCREENING_TRIAL_COUNT, 1)]
    if np.linalg.matrix_rank(subset) == np.linalg.matrix_rank(rows) and not _count_separated_rows(subset):
        return
    if (count := _count_separated_rows(rows)) >= MIN_SEPARATED_TRIALS:
        detail = (
            f"A combination of the regressors predicts at least {count:,} of {len(rows):,} choices, and "
            "none wrongly."
        )
        yield Flag("separable", "", detail)


def _count_separated_rows(rows: Array) -> int:
    """Count the positive margins of the weights that maximise their sum while none is negative."""
    result = scipy.optimize.linprog(-rows.sum(axis=0), A_ub=-rows, b_ub=np.zeros(len(rows)), bounds=(-1, 1))
    return int(np.count_nonzero(rows @ result.x > _MIN_MARGIN)) if result.success else 0
