"""Finding the trials whose data and parameters are equal, so that a costly term is evaluated once."""

import numpy as np

from trialwise.arrays import Array, Arrays

# If more than this fraction of the trials are distinct, little is saved.
MAX_DISTINCT_FRACTION = 0.7


def find_distinct_trials(codes: Array, parameters: Arrays) -> tuple[Array, Array] | None:
    """Return the indices of the distinct trials, and each trial's index into those; None if most differ.

    `codes` are (trial,) integers that identify the data, and `parameters` broadcast to (batch, trial).
    """
    varying = [values for values in parameters.values() if values.shape[1] > 1]
    # Equal trials have equal keys. The converse is verified.
    keys = codes + sum(np.pi**power * values.sum(axis=0) for power, values in enumerate(varying, 1))
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    if len(first) > MAX_DISTINCT_FRACTION * len(codes):
        return None
    representatives = first[inverse]
    are_equal = (
        np.array_equal(values, values.take(representatives, axis=-1)) for values in [codes, *varying]
    )
    return (first, inverse) if all(are_equal) else None


def select_trial_parameters(parameters: Arrays, indices: Array) -> dict[str, Array]:
    """Return the (batch, trial or 1) `parameters` of the trials at `indices`."""
    return {
        name: values if values.shape[1] == 1 else values.take(indices, axis=1)
        for name, values in parameters.items()
    }
