"""The test of change and the flags for suspect data, from a file to the outputs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.analysis.data_flags import find_fast_guesses
from trialwise.analysis.group import compare
from trialwise.workflows import simulate

INPUTS = Path(__file__).parent / "inputs"
QUIET = {"jobs": 1, "progress": False}
VALUES = {"drift": 1.5, "threshold": 1.4, "nondecision": 0.3}


def fit_file(name, models, **options):
    return tw.fit(INPUTS / f"{name}.csv", models, **QUIET, **options)


def simulate_table(trial_count=100, seed=0, subjects=1):
    table = tw.simulate("stationary", subjects, trial_count, values=VALUES, seed=seed)
    return table[["subject", "rt", "correct"]]


def test_post_error_slowing_is_not_change():
    study = fit_file("posterror", "stationary", formulas="nondecision ~ lag(correct, fill=1)")
    assert study.check_change(**QUIET).table["changed"].tolist() == [False] * 3


def test_regression_on_block_number_is_change():
    study = fit_file("practice_by_block", "stationary", formulas="drift ~ block")
    assert study.check_change(**QUIET).table["changed"].tolist() == [True]


def test_best_changing_model_is_tested_when_it_loses():
    study = fit_file("variable_and_practised", ["stationary", "variability", "trend"])
    assert next(study.chosen()).name == "variability"
    table = study.check_change(**QUIET).table
    assert table[["model", "changed"]].to_numpy().tolist() == [["trend", True]]
    assert "The parameters changed" in repr(study)


def test_best_models_blocked_condition_is_not_change_in_a_rival():
    speed = np.arange(240) // 30 % 2
    table = pd.DataFrame({"speed": speed, "y": 2 * speed + np.random.default_rng(0).normal(size=240)})
    means = {"informed": tw.Regression("speed"), "walk": tw.RandomWalk()}
    study = tw.fit(
        table, {name: tw.Model(tw.Gaussian(), mean=m, sd=1.0) for name, m in means.items()}, **QUIET
    )
    assert study.check_change(**QUIET).table[["model", "changed"]].to_numpy().tolist() == [["walk", False]]
    assert study.check_change(model="walk", **QUIET).table["changed"].tolist() == [True]
    assert "gives no evidence that the parameters changed" in repr(study)


def test_released_result_is_shown_until_the_test_is_repeated(tmp_path):
    study = tw.load(shutil.copytree(Path(__file__).parents[1] / "released" / "study", tmp_path / "study"))
    assert "release 0.1.0" in " ".join(repr(study).split())
    assert study.check_change(**QUIET).table[["model", "changed"]].to_numpy().tolist() == [["regime", False]]
    assert "release 0.1.0" not in " ".join(repr(study).split())


@pytest.mark.parametrize(
    "options",
    [
        {"models": ["stationary", "trend"]},
        {"models": "random-walk"},
        {"models": "random-walk", "as_published": True, "engine": "neural"},
        {"models": "stationary", "formulas": "drift ~ trial"},
        {"models": "stationary", "formulas": "drift ~ lag(correct, fill=1)"},
        {"models": "stationary", "forecast": 10},
    ],
)
def test_sorted_rows_are_refused_where_order_is_used(options):
    with pytest.raises(tw.InputError, match="sorted by response time"):
        fit_file("sorted", **options)


def test_rows_sorted_by_signed_time_are_refused():
    table = simulate_table().assign(correct=np.arange(100) % 2)
    with pytest.raises(tw.InputError, match="sorted by response time"):
        tw.fit(table.iloc[np.argsort(table["rt"] * (table["correct"] - 0.5))], "trend", **QUIET)


def test_sorted_rows_are_flagged_in_every_output(tmp_path):
    study = fit_file("sorted", "stationary", out=tmp_path, pictures=False)
    assert "sorted-rows" in study.flags["flag"].tolist()
    assert "sorted-rows" in repr(tw.load(tmp_path))
    for name in ("evidence.csv", "report.html"):
        assert "sorted-rows" in (tmp_path / name).read_text(encoding="utf-8")


def test_warnings_flag_only_the_subjects_concerned():
    table = simulate_table(subjects=2)
    is_early = table.index < 10
    table = table.assign(phase=np.where(is_early, "practice", "test"), note=np.where(is_early, "Ann", "ann"))
    flags = tw.fit(table, "stationary", **QUIET).flags
    assert flags.query("flag == 'extra-rows'")["subject"].tolist() == ["1"]
    assert "similar-labels" in flags["flag"].tolist()
    assert "Ann" not in json.dumps(flags["detail"].tolist())


def test_fast_guesses_are_flagged_by_line(tmp_path):
    def get_details(path, **options):
        flags = tw.fit(path, "stationary", **QUIET, **options).flags
        return flags.query("flag == 'fast-guesses'")["detail"].tolist()

    (detail,) = get_details(INPUTS / "fast_guesses.csv", as_published=True)
    assert "line 42 " in detail and "line 152 " in detail and detail.count("line ") == 2
    assert not get_details(INPUTS / "fast_guesses.csv")
    header, rest = (INPUTS / "fast_guesses.csv").read_text().split("\n", 1)
    (tmp_path / "spaced.csv").write_text(f"{header}\n\n{rest}")
    assert "line 43 " in get_details(tmp_path / "spaced.csv", as_published=True)[0]


def test_fast_guess_detection_separates_clean_from_contaminated_times():
    table = tw.simulate("stationary", 200, 300, values={"lapse": 0, "nondecision": 0.3}, seed=0)
    times = table["rt"].to_numpy().reshape(200, 300)
    assert np.mean([find_fast_guesses(row).any() for row in times]) <= 0.02
    assert np.mean([find_fast_guesses(np.append(row, 0.18))[-1] for row in times]) >= 0.8


def test_one_response_is_flagged():
    (detail,) = fit_file("one_response", "stationary").flags.query("flag == 'one-response'")["detail"]
    assert "threshold and bias rest on the priors" in detail


def test_misfit_flags_a_wrong_model_and_rarely_the_true_one():
    table = simulate_table(200, subjects=12)
    assert tw.fit(table, "stationary", **QUIET).flags["flag"].tolist().count("misfit") <= 1
    bimodal = table.assign(rt=table["rt"] + 2.5 * (np.arange(len(table)) % 2))
    flagged_count = tw.fit(bimodal, "stationary", **QUIET).flags["flag"].tolist().count("misfit")
    assert flagged_count >= 9


def test_tied_families_have_no_winner():
    families = {"small": ["a", "b"], "large": ["c", "d", "e"]}
    result = compare(pd.read_csv(INPUTS / "tied_evidence.csv"), families=families)
    assert result.families["exceedance"].tolist() == pytest.approx([0.5, 0.5], abs=0.03)


def test_simulate_draws_and_reports_a_fresh_seed(monkeypatch, pinned_simulation_seed):
    monkeypatch.setattr(simulate, "draw_seed", pinned_simulation_seed)
    first, second = (tw.simulate("stationary", trials=20) for _ in range(2))
    assert not first.equals(second)
    pd.testing.assert_frame_equal(tw.simulate("stationary", trials=20, seed=first.attrs["seed"]), first)
