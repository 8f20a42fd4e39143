import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import stats

from trialwise.analysis.draw_summaries import GroupMeanAccumulator, QuantityDraws, compute_nan_quantiles


def build_draws(values, names=("a",), observed=None):
    return QuantityDraws(pd.DataFrame({"name": list(names)}), np.reshape(values, (-1, len(names))), observed)


@given(arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-9, 9) | st.just(np.nan)))
def test_quantiles_match_numpy(values):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = np.nanquantile(values, [0, 0.1, 0.5, 1], axis=1).T
    np.testing.assert_allclose(compute_nan_quantiles(values, [0, 0.1, 0.5, 1]), expected, atol=1e-12)


def test_zero_posterior_variance_gives_student_interval():
    values, accumulator = np.array([1.0, 2.5, 1.7, 3.1, 0.4, 2.2]), GroupMeanAccumulator()
    for value in values:
        accumulator.add_subject(build_draws(np.full(200, value)))
    row = accumulator.summarize(np.random.default_rng(0)).iloc[0]
    interval = stats.t.interval(0.9, 5, values.mean(), stats.sem(values))
    assert (row["subjects"], row["mean"], row["sd"]) == pytest.approx((6, values.mean(), stats.sem(values)))
    # A 5% quantile of 4,000 such draws has a standard error of 0.021.
    assert (row["q05"], row["q95"]) == pytest.approx(interval, abs=0.08)


def test_posterior_variance_widens_the_interval():
    rng, accumulator = np.random.default_rng(0), GroupMeanAccumulator()
    for _ in range(25):
        accumulator.add_subject(build_draws(rng.normal(3, 1, 2000)))
    # The subjects' mean has a variance of 1/25, and the population's mean as much again about it.
    assert accumulator.summarize(rng)["sd"][0] == pytest.approx(np.sqrt(2 / 25), rel=0.04)


def test_a_check_averages_only_the_subjects_who_have_a_statistic():
    accumulator = GroupMeanAccumulator()
    accumulator.add_subject(build_draws([[1, 10], [3, np.nan]], "ab", np.array([[2.0, 20.0]])))
    accumulator.add_subject(build_draws([[30], [50]], "b", np.array([[40.0]])))
    table = accumulator.summarize(np.random.default_rng(0)).set_index("name")
    assert table["subjects"].tolist() == [1, 2]
    assert table["median"].tolist() == [2, 35]
    assert table.loc["a", "observed"] == 2
