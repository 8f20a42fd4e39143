"""Credible intervals of paths, on data simulated from the prior."""

from dataclasses import replace

import numpy as np
import pytest

import trialwise as tw
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_plain_design
from trialwise.models.simulation import simulate_from_prior

LEVELS = tuple(np.arange(1, 100) / 100)


def compute_coverage(model, dataset_count, trials, rng):
    """Return the (data set, parameter) fraction of true values inside the 90% interval."""
    design = bind_model(model, build_plain_design(trials))
    truth, fractions = simulate_from_prior(design, rng, dataset_count), []
    for k in range(dataset_count):
        frame = design.trials.frame.assign(rt=truth.outcomes["rt"][k], correct=truth.outcomes["response"][k])
        bound = bind_model(model, replace(design.trials, frame=frame), design.time_scale)
        paths = run_inference(bound, InferenceOptions(levels=LEVELS), rng).trajectories
        for name, values in truth.parameters.items():
            # A true value on a bound ties with several quantiles, and takes any of their ranks.
            below, at_or_below = (
                (paths[name].quantiles < values[k] + tie).sum(axis=0) for tie in (-1e-9, 1e-9)
            )
            rank = rng.integers(below, at_or_below, endpoint=True)
            fractions.append(np.mean((rank >= 5) & (rank < 95)))
    return np.reshape(fractions, (dataset_count, -1))


@pytest.mark.slow
@pytest.mark.parametrize("as_published", [True, False])
@pytest.mark.parametrize("preset", ["random-walk", "mixture", "levy", "regime"])
def test_intervals_have_90_percent_coverage(preset, as_published):
    fractions = compute_coverage(
        tw.preset(preset, as_published=as_published), 200, 50, np.random.default_rng(1)
    )
    errors = fractions.std(axis=0) / np.sqrt(len(fractions))
    print(
        preset,
        as_published,
        f"{fractions.mean():.3f}",
        fractions.mean(axis=0).round(3),
        "+-",
        errors.round(3),
    )
    assert 0.87 <= fractions.mean() <= 0.93
    assert np.all(np.abs(fractions.mean(axis=0) - 0.9) < 3 * errors)
