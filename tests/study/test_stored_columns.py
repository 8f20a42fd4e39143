"""Results and tasks hold only the columns that options and models use."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import h5py
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from typer.testing import CliRunner

import trialwise as tw
from trialwise.cli import app
from trialwise.execution.failure import TaskFailure
from trialwise.execution.workers import TaskRunner
from trialwise.models.presets import PRESETS
from trialwise.models.used_columns import _compute_binding_digest, find_used_columns, select_columns

LEAK = Path(__file__).parent / "inputs" / "leak.csv"
PRIVATE_COLUMNS = ["prolific_pid", "ip_address", "email"]
PRIVATE_TEXTS = [*PRIVATE_COLUMNS, "FAKEPROLIFIC", "192.0.2.", "example.org", str(LEAK.parent)]
QUIET = {"draws": 20, "jobs": 1, "pictures": False, "shuffle": False, "report": False, "progress": False}


def find_private_texts(contents):
    return [text for text in PRIVATE_TEXTS if text.encode() in contents]


def read_uncompressed(path):
    contents = [path.read_bytes()]
    if path.suffix == ".nc":
        with h5py.File(path) as file:
            file.visititems(
                lambda _, item: (
                    contents.append(item[()].tobytes()) if isinstance(item, h5py.Dataset) else None
                )
            )
    return b"".join(contents)


@pytest.fixture
def sent_tasks(monkeypatch):
    """The pickle of every task that is given to workers."""
    pickles, original_map = [], TaskRunner.map

    def record(task):
        pickles.append(cloudpickle.dumps(task, pickle.HIGHEST_PROTOCOL))
        return task

    def recording_map(self, function, tasks, *arguments, **options):
        return original_map(self, function, map(record, tasks), *arguments, **options)

    monkeypatch.setattr(TaskRunner, "map", recording_map)
    return pickles


@pytest.fixture(scope="module")
def table():
    table = tw.simulate("stationary", 2, 40, seed=1)[["subject", "rt", "correct"]]
    rng = np.random.default_rng(0)
    return table.assign(
        coherence=rng.random(len(table)),
        hand=rng.choice(["left", "right"], len(table)),
        email="a@example.org",
    )


def test_unused_columns_are_in_no_output_and_no_task(sent_tasks, tmp_path):
    trials = tw.read(LEAK, condition="condition")
    study = tw.fit(trials, "stationary", out=tmp_path / "fit", forecast=2, draws=20, jobs=1, progress=False)
    tw.sensitivity(study, 30, jobs=1, progress=False)
    options = {"datasets": 2, "jobs": 1, "progress": False}
    tw.validate(fits=study, out=tmp_path / "from_fits", **options)
    tw.validate("stationary", design=trials, out=tmp_path / "from_priors", **options)
    study.save(tmp_path / "copy", pictures=False, shuffle=False, report=False)
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"report.html", "study.json", "predictions.csv"} <= {path.name for path in paths}
    assert {path: texts for path in paths if (texts := find_private_texts(read_uncompressed(path)))} == {}
    assert len(sent_tasks) >= 8
    assert find_private_texts(b"".join(sent_tasks)) == []
    assert set(tw.load(tmp_path / "fit")["s01", "stationary"].trials.table) == {
        "trial",
        "condition",
        "rt",
        "correct",
    }


def test_pooling_sends_no_unused_column_and_notices_a_changed_group(sent_tasks, tmp_path):
    table = tw.simulate("stationary", 6, 20, seed=2).assign(email="a@example.org", x=[0, 1] * 60)
    model = tw.Model(tw.Diffusion(), drift=tw.Regression("0 + scale(x)"), threshold=1.5, nondecision=0.05)
    contrasts = []
    for group in (table["subject"] > 3, table["subject"] <= 3):
        study = tw.fit(
            table.assign(group=group * 1), model, pool=True, between="group", out=tmp_path, **QUIET
        )
        contrasts.append(study.population.query("kind == 'contrast'")["mean"].item())
    assert contrasts[0] != contrasts[1]
    assert find_private_texts(b"".join(sent_tasks)) == []


def test_study_from_fit_checks_by_any_column(table):
    study = tw.fit(table, "stationary", **QUIET)
    assert set(study.check_conditions(by="hand", draws=10).table["level"]) == {"left", "right"}
    assert study["2", "stationary"].trials.table["hand"].tolist() == table["hand"][40:].tolist()


def test_loaded_study_says_how_to_supply_a_column(table, tmp_path):
    expected = tw.fit(table, "stationary", out=tmp_path, **QUIET).check_conditions(by="hand", draws=10).table
    for by in ("hand", "hand == 'left'"):
        with pytest.raises(tw.InputError, match=r"no column 'hand'.*trials=.*`keep`"):
            tw.load(tmp_path).check_conditions(by=by)
    assert_frame_equal(tw.load(tmp_path, trials=table).check_conditions(by="hand", draws=10).table, expected)
    for other in (table[::-1], table[1:], table[40:]):
        with pytest.raises(tw.InputError, match="trials that were fitted"):
            tw.load(tmp_path, trials=other).path_means(by="hand")


def test_keep_stores_a_column(table, tmp_path):
    table.to_csv(tmp_path / "data.csv", index=False)
    command = ["fit", str(tmp_path / "data.csv"), "--model", "stationary", "--out", str(tmp_path / "out")]
    command += ["--no-report", "--no-shuffle", "--no-pictures", "--jobs", "1", "--keep", "Hand"]
    assert CliRunner().invoke(app, command).exit_code == 0
    assert set(tw.load(tmp_path / "out").path_means(by="hand").table["level"]) == {"left", "right"}
    with pytest.raises(tw.InputError, match="no column 'foot'"):
        tw.fit(table, "stationary", keep="foot")


@pytest.mark.parametrize("keep", [[], ["email"]])
def test_simulate_command_omits_the_attributes_of_real_participants(keep, tmp_path):
    command = ["simulate", "--model", "stationary", "--design", str(LEAK), "--out", str(tmp_path / "new.csv")]
    result = CliRunner().invoke(app, [*command, *(word for name in keep for word in ("--keep", name))])
    assert result.exit_code == 0 and "ip_address" in result.output
    columns = set(pd.read_csv(tmp_path / "new.csv"))
    assert "condition" in columns and columns & set(PRIVATE_COLUMNS) == set(keep)


def test_only_a_used_column_makes_a_fit_stale(table, tmp_path):
    models = {"plain": tw.preset("stationary")}
    modified_time = tw.fit(table, models, out=tmp_path, **QUIET)["1", "plain"].path.stat().st_mtime_ns
    models["regression"] = tw.with_formulas(models["plain"], "drift ~ coherence")
    study = tw.fit(table.drop(columns="hand").assign(email="other"), models, out=tmp_path, **QUIET)
    assert study["1", "plain"].path.stat().st_mtime_ns == modified_time
    assert len(tw.load(tmp_path).path_means(by="coherence > 0.5", model="plain").table) == 2 * 2 * 3
    with pytest.raises(tw.InputError, match=r"'regression'.*differs in its columns"):
        tw.fit(table.assign(coherence=1 - table["coherence"]), models, out=tmp_path, **QUIET)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        (tw.Regression("C(Hand) + lag(coherence, fill=0)"), {"hand", "coherence"}),
        (tw.By("coherence > 0.5"), {"coherence"}),
        (tw.By("hand", tw.RandomWalk()), {"hand"}),
        (tw.HiddenStates(2, column="coherence"), {"coherence"}),
        (tw.HiddenStates(2, name="email"), set()),
    ],
)
def test_built_in_terms_use_the_columns_that_they_name(table, description, expected):
    subjects = [trials for _, trials in tw.read(table).by_subject()]
    used = find_used_columns(tw.Model(tw.Diffusion(), drift=description), subjects)
    assert used - {"rt", "correct"} == expected


@pytest.mark.parametrize("name", PRESETS)
def test_every_preset_binds_alike_without_unused_columns(name):
    table = tw.simulate(name, 1, 30)
    columns = {
        key: values[0] if len(values) == 1 else values for key, values in table.attrs["columns"].items()
    }
    trials, model = tw.read(table.assign(email="a@example.org"), **columns), tw.preset(name)
    selected = select_columns(trials, find_used_columns(model, [trials]))
    assert "email" not in selected.table
    assert _compute_binding_digest(model, selected) == _compute_binding_digest(model, trials)


@dataclass(frozen=True)
class OffsetNormal(tw.ObservationModel):
    """Reads its columns without indexing by name."""

    timed = False

    def parameters(self, trials, time_scale):
        return {"mean": tw.Parameter(tw.Normal())}

    def outcomes(self, trials):
        return {"y": trials.table.loc[:, "coherence"].to_numpy()}

    def inputs(self, trials):
        return {"offset": (trials.table.filter(like="han") == "left").to_numpy().sum(axis=1) * 1.0}

    def sample(self, data, parameters, rng):
        return {"y": rng.normal(parameters["mean"] + data["offset"])}

    def log_density(self, data, parameters):
        return -0.5 * (data["y"] - parameters["mean"] - data["offset"]) ** 2


def test_user_defined_component_keeps_the_columns_that_it_reads(table, tmp_path):
    tw.fit(table, {"offset": tw.Model(OffsetNormal())}, out=tmp_path, **QUIET)
    fit = tw.load(tmp_path)["1", "offset"]
    assert set(fit.trials.table) == {"rt", "correct", "coherence", "hand"}
    expected = (table["coherence"] - (table["hand"] == "left"))[:40].sum() / 41
    assert fit.parameters["mean"].item() == pytest.approx(expected, abs=0.05)


def test_stored_trace_holds_no_directory():
    try:
        pd.Series([]).iloc[0]
    except IndexError as error:
        trace = TaskFailure.from_exception(error).trace
    assert 'File "test_stored_columns.py", line' in trace
    assert str(Path(__file__).parent) not in trace and "site-packages" not in trace
