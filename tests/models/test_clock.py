"""Detecting a coarse clock, and scoring a recorded time as an interval."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats

import trialwise as tw
from trialwise.models.binding import bind_model
from trialwise.models.clock import detect_clock
from trialwise.models.recording import annotate_recording
from trialwise.models.simulation import simulate_from_prior

INPUTS = Path(__file__).parent / "inputs"
TRUE_VALUES = {"drift": 3.0, "threshold": 0.8, "nondecision": 0.27}
FIXED_MODEL = tw.Model(tw.Diffusion(), lapse=0, **TRUE_VALUES)


def sample_times(seed, count):
    return 0.3 + np.random.default_rng(seed).lognormal(-1.3, 0.5, count)


def simulate_table(count, seed, tick=None):
    table = tw.simulate(FIXED_MODEL, trials=count, seed=seed)[["rt", "correct"]]
    return table.assign(rt=np.round(table["rt"] / tick) * tick) if tick else table


def bind_annotated(model, table):
    return bind_model(model, annotate_recording(tw.read(table, rt_unit="s"), [model]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    tick=st.floats(1 / 60, 0.1),
    phase=st.floats(0, 1),
    jitter=st.sampled_from([0, 0.0005, 0.0015]),
    decimals=st.sampled_from([3, 9]),
    count=st.integers(80, 3000),
)
def test_detects_shifted_jittered_and_rerounded_clocks(tick, phase, jitter, decimals, count):
    times = (np.floor(sample_times(count, count) / tick) + phase) * tick
    times = np.round(times + np.random.default_rng(0).normal(0, jitter, count), decimals)
    assert detect_clock(times).tick == pytest.approx(tick, rel=0.02)


@pytest.mark.parametrize("count", [5, 20, 60, 500])
def test_detects_no_clock_in_millisecond_times(count):
    for seed in range(100):
        assert detect_clock(np.round(sample_times(seed, count), 3)) is None


def test_detects_no_clock_in_narrow_modes_or_a_repeated_timeout():
    rng = np.random.default_rng(0)
    assert detect_clock(rng.normal(rng.choice([0.4, 0.5, 0.6], 600), 0.01)) is None
    assert detect_clock(np.minimum(sample_times(0, 600), 0.5)) is None
    assert detect_clock(np.full(50, 0.5)) is None


def test_clock_is_detected_per_session():
    table = pd.concat([simulate_table(200, 0, 0.05), simulate_table(200, 1, 1 / 60)])
    trials = tw.read(table.assign(session=np.repeat([1, 2], 200)), session="session")
    ticks = annotate_recording(trials, [FIXED_MODEL])["clock_tick"]
    assert ticks[[0, -1]] == pytest.approx([0.05, 1 / 60], rel=1e-4)


@pytest.mark.parametrize("tick", [1 / 60, 0.05, 0.1])
def test_likelihood_is_the_density_averaged_over_the_tick(tick):
    bound = bind_annotated(FIXED_MODEL, simulate_table(300, 0, tick))
    actual = np.exp(bound.log_likelihood(bound.compute_statics(np.zeros((1, 0))))[0])
    times, responses = bound.trials["rt"], bound.trials["correct"]
    offsets = np.linspace(-tick / 2, tick / 2, 401)[:, None]
    density = np.exp(
        FIXED_MODEL.observation.log_density({"rt": times + offsets, "response": responses}, TRUE_VALUES)
    )
    expected = integrate.simpson(density, x=offsets[:, 0], axis=0) / tick
    assert np.abs(actual - expected).max() * tick < 1e-3
    assert np.log(actual).sum() == pytest.approx(np.log(expected).sum(), abs=0.3)


@pytest.mark.parametrize("tick", [1 / 60, 0.05, 0.1])
def test_tick_probabilities_sum_to_one_at_any_nondecision_time(tick):
    times = np.arange(1, 5 / tick) * tick
    trials = tw.read(pd.DataFrame({"rt": np.tile(times, 2), "correct": np.repeat([0, 1], len(times))}))
    trials.frame["clock_tick"], trials.frame["clock_offset"] = tick, 0.0
    bound = bind_model(FIXED_MODEL, trials, time_scale=0.4)
    statics = bound.compute_statics(np.zeros((1, 0))) | {"nondecision": np.linspace(0.2, 0.3, 101)}
    assert np.exp(bound.log_likelihood(statics)).sum(axis=1) * tick == pytest.approx(1, abs=5e-5)


def test_tick_probability_of_a_narrow_density_is_at_most_one():
    table = simulate_table(300, 0, 0.05)
    means = np.linspace(0.32, 0.38, 601)
    bound = bind_annotated(tw.Model(tw.Gaussian("rt"), sd=1e-4, lapse=0), table)
    terms = bound.log_likelihood({"mean": means, "sd": np.array([1e-4]), "lapse": np.zeros(1)})
    assert terms.max() == pytest.approx(-np.log(0.05), abs=1e-4)


def test_simulated_times_lie_on_the_clock():
    table = simulate_table(300, 0, 0.05)
    bound = bind_annotated(FIXED_MODEL, table.assign(rt=table["rt"] + 0.013))
    times = simulate_from_prior(bound, np.random.default_rng(0), 20).outcomes["rt"]
    assert np.abs((times - 0.013 + 0.025) % 0.05 - 0.025).max() < 1e-4


@pytest.mark.parametrize("tick", [1 / 60, 0.05, 0.1])
def test_rounding_does_not_bias_parameters(tick):
    models = {"model": tw.Model(tw.Diffusion(), lapse=0)}
    fit = tw.fit(simulate_table(4000, 1, tick), models, jobs=1)["1", "model"]
    estimates = fit.parameters.set_index("parameter").loc[list(TRUE_VALUES)]
    assert np.all(estimates["sd"] < [0.07, 0.015, 0.003])
    assert np.all(
        np.abs(estimates["mean"] - list(TRUE_VALUES.values())) < stats.norm.isf(5e-4) * estimates["sd"]
    )


@pytest.mark.slow
def test_a_state_does_not_collapse_onto_one_tick():
    study = tw.fit(INPUTS / "fast_frames.csv", ["stationary", "two-state"], jobs=1)
    assert study["1", "stationary"].log_evidence - study["1", "two-state"].log_evidence > 2
