import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import trialwise as tw
from trialwise.cli import app
from trialwise.models.resolution import resolve_models

MODELS = ["effect = stationary; drift ~ x", "stationary"]
OPTIONS = {"jobs": 1, "progress": False, "pictures": False, "report": False, "shuffle": False}


def build_table(seed):
    values = {"drift": 2.0, "threshold": 1.4, "nondecision": 0.3}
    table = tw.simulate("stationary", trials=40, values=values, seed=seed)[["rt", "correct"]]
    return table.assign(x=np.random.default_rng(seed).normal(size=40), keep=np.arange(40) % 13 != 0)


def test_wide_table_has_a_row_for_each_input_row(tmp_path):
    table = pd.concat([build_table(0).assign(subject="=a"), build_table(1).assign(subject="b")]).sort_index()
    study = tw.fit(tw.read(table, where="keep"), MODELS, out=tmp_path / "study", **OPTIONS)
    result = CliRunner().invoke(app, ["export", str(study.folder), "--out", str(tmp_path / "wide.csv")])
    assert result.exit_code == 0, result.output
    wide = pd.read_csv(tmp_path / "wide.csv")
    assert wide["row"].tolist() == list(range(80))
    assert wide["effect.drift"].notna().tolist() == table["keep"].tolist()
    assert set(wide["subject"].dropna()) == {"'=a", "b"}
    drifts = study.trajectories.query("model == 'effect' and parameter == 'drift'").sort_values("row")
    np.testing.assert_allclose(wide["effect.drift"].dropna(), drifts["mean"], rtol=1e-5)
    selected = tw.export(study, models="effect", statistics=["sd", "q05"]).dropna(subset="trial")
    np.testing.assert_allclose(selected[["drift.sd", "drift.q05"]], drifts[["sd", "q05"]])

    (tmp_path / "own.csv").write_text("data")
    with pytest.raises(tw.InputError, match=r"own\.csv"):
        tw.export(study, tmp_path / "own.csv")
    with pytest.raises(tw.InputError, match="`statistics` must be among"):
        tw.export(study, statistics="mode")
    with pytest.warns(UserWarning, match="onsets are n/a"):
        tw.export(study, bids=tmp_path / "bids")
    assert sorted(path.name for path in (tmp_path / "bids").rglob("*.tsv")) == [
        f"sub-{label}_task-trialwise_desc-trialwise_events.tsv" for label in "ab"
    ]


def test_bids_events_keep_their_entities_and_onsets(tmp_path):
    paths = [tmp_path / f"sub-01_ses-pre_task-dots_run-{run}_events.tsv" for run in (1, 2)]
    for seed, path in enumerate(paths):
        events = build_table(seed).assign(onset=4.0 * np.arange(40) + seed, duration=2, trial_type="@dots")
        events.to_csv(path, sep="\t", index=False)
    study = tw.fit(tw.read(paths), MODELS[0], **OPTIONS)
    wide = tw.export(study, bids=tmp_path / "bids")
    stem = tmp_path / "bids/sub-01/ses-pre/func/sub-01_ses-pre_task-dots_run-2_desc-trialwise_events"
    events = pd.read_csv(stem.with_suffix(".tsv"), sep="\t")
    assert list(events)[:2] == ["onset", "duration"] and set(events["trial_type"]) == {"'@dots"}
    np.testing.assert_allclose(events["onset"], 4 * np.arange(40) + 1)
    np.testing.assert_allclose(events["drift"], wide["drift"][40:], rtol=1e-5)
    assert "drift" in json.loads(stem.with_suffix(".json").read_text())


def test_model_text_has_a_name_and_formulas():
    models = resolve_models(["a b = levy; threshold ~ x:y ; drift ~ C(z == ';');", "stationary; drift ~ x"])
    assert models == {
        "a b": tw.with_formulas(tw.preset("levy"), ["threshold ~ x:y", "drift ~ C(z == ';')"]),
        "stationary": tw.with_formulas(tw.preset("stationary"), "drift ~ x"),
    }
    for text, message in [("a = drift ~ x", "needs a preset"), ("a = stationary; x", "needs a parameter")]:
        with pytest.raises(tw.InputError, match=message):
            resolve_models(text)


def test_a_models_own_formula_adds_to_the_studys():
    table = build_table(0).assign(z=np.arange(40) % 2)
    study = tw.fit(table, MODELS[0], formulas="drift ~ z", **OPTIONS)
    assert {"drift.x", "drift.z"} <= set(study.parameters["parameter"])
