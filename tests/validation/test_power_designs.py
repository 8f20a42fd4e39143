"""Resizing a design stretches time, and keeps conditions and groups balanced."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trialwise as tw
from trialwise.models.experimental_designs import convert_to_design, read_design
from trialwise.validation.power_designs import assign_designs, resize_design

DESIGN = convert_to_design(
    read_design(
        pd.DataFrame(
            {
                "t": np.linspace(-1, 1, 120),
                "alternating": ["left", "right"] * 60,
                "blocked": np.repeat(list("ABBA"), 30),
                "rare": np.random.default_rng(0).permutation(120) < 24,
                "signal": np.random.default_rng(1).standard_normal(120),
            }
        )
    )
)


@given(st.integers(20, 1000), st.booleans())
def test_time_spans_its_range_at_every_length(trial_count, keep_sequence):
    resized = resize_design(DESIGN, trial_count, ["t", "trial", "alternating"], keep_sequence=keep_sequence)
    assert resized.table["t"].to_numpy() == pytest.approx(np.linspace(-1, 1, trial_count))
    assert resized.table["trial"].to_numpy() == pytest.approx(np.linspace(1, 120, trial_count))
    assert resized["trial"].tolist() == list(range(1, trial_count + 1))


@given(st.integers(40, 1000))
def test_every_combination_keeps_its_proportion(trial_count):
    names = ["alternating", "blocked", "rare"]
    resized = resize_design(DESIGN, trial_count, [*names, "signal"])
    expected = DESIGN.table.value_counts(names) * trial_count / len(DESIGN)
    assert resized.table.value_counts(names).sub(expected, fill_value=0).abs().max() <= 1
    assert set(resized.table["signal"]) <= set(DESIGN.table["signal"])


@pytest.mark.parametrize("trial_count", [40, 240])
def test_blocks_are_stretched_and_alternation_stays_unconfounded_with_time(trial_count):
    table = resize_design(DESIGN, trial_count, ["t", "blocked", "alternating"]).table
    assert np.mean(table["blocked"] == np.repeat(list("ABBA"), trial_count // 4)) > 0.95
    assert table.groupby("alternating")["t"].mean().abs().max() < 0.05


def test_too_few_trials_for_the_levels_are_refused():
    with pytest.raises(tw.InputError, match="cannot include all 2 levels of 'rare'"):
        resize_design(DESIGN, 2, ["rare"])


@pytest.mark.parametrize("subject_count", [4, 8, 40])
def test_groups_keep_their_proportions(subject_count):
    groups = np.array(["old", "young", "young", "young"] * 2)
    assert np.mean(groups[assign_designs(pd.DataFrame({"group": groups}), subject_count)] == "old") == 0.25
