import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import trialwise as tw
from trialwise.models.binding import bind_model
from trialwise.models.presets import PRESETS


def test_fixed_values_give_the_known_accuracy_and_mean_time():
    drift, threshold, n = 1.0, 1.5, 20_000
    values = {"drift": drift, "threshold": threshold, "nondecision": 0.3, "lapse": 0}
    table = tw.simulate("levy", 4, n // 4, values=values)
    assert list(table) == ["subject", "trial", "rt", "correct", "drift", "threshold", "nondecision"]
    assert table["correct"].mean() == pytest.approx(1 / (1 + np.exp(-drift * threshold)), abs=2 / n**0.5)
    mean = 0.3 + threshold / (2 * drift) * np.tanh(drift * threshold / 2)
    assert table["rt"].mean() == pytest.approx(mean, abs=4 * table["rt"].std() / n**0.5)


def test_given_setting_is_fixed_and_others_are_sampled():
    table = tw.simulate("random-walk", 2, 2000, values={"drift.sigma": 0.001}, seed=3)
    assert table.groupby("subject")["drift"].diff().std() == pytest.approx(0.001, rel=0.05)
    assert table.attrs["statics"]["drift.sigma"] == {1: 0.001, 2: 0.001}
    assert len(set(table.attrs["statics"]["threshold.sigma"].values())) == 2


def test_seed_is_reproducible_and_times_scale_with_time_scale():
    assert_frame_equal(tw.simulate("regime", 2, 30, seed=5), tw.simulate("regime", 2, 30, seed=5))
    fast, slow = (tw.simulate("stationary", 3, 30, time_scale=scale, seed=0)["rt"] for scale in (0.5, 4))
    assert np.allclose(slow, 8 * fast)


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_is_simulated_and_read_back(name):
    table = tw.simulate(name, 1, 40)
    trials = tw.read(table, **table.attrs["columns"])
    assert (
        bind_model(tw.preset(name), trials).likelihood.observed.sum()
        == table.get("rt", table.get("correct", table.get("choice"))).notna().sum()
        > 30
    )


def test_subjects_cycle_through_designs_and_outcomes_are_replaced():
    design = pd.DataFrame({"subject": list("aabbb"), "x": [0, 1, 1, 0, 1], "rt": 900, "correct": 1})
    model = tw.Model(tw.Diffusion(), drift=tw.Regression("x"))
    table = tw.simulate(model, 3, design=design, values={"drift.Intercept": 1, "drift.x": 2})
    assert table["subject"].tolist() == [1, 1, 2, 2, 2, 3, 3]
    assert table["drift"].tolist() == [1, 3, 3, 1, 3, 1, 3]
    assert (table["rt"] < 900).all()
    assert tw.simulate(model, 1, 5, design=design)["x"].tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": {"drift.sigm": 1}}, r"drift\.sigma"),
        ({"values": {"drift.sigma": -1}}, "cannot be -1"),
        ({"values": {"threshold": -1}}, "threshold"),
        ({"trials": None}, "`trials`"),
        ({"trials": 0}, "`trials`"),
        ({"subjects": 100_000, "trials": 100_000}, "fewer"),
    ],
)
def test_invalid_requests_are_rejected(options, message):
    with pytest.raises(tw.InputError, match=message):
        tw.simulate("levy", **{"trials": 10, **options})
