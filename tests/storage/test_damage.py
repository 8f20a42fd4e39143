"""Damage to a stored file is detected, and never becomes a number in a table."""

import json
import shutil
from pathlib import Path

import h5py
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal

import trialwise as tw
from trialwise.storage.fit_file import CorruptFitError

RELEASED = Path(__file__).parents[1] / "released"
TRIALS = tw.simulate("stationary", 1, 40)
OPTIONS = {"draws": 20, "jobs": 1, "pictures": False, "shuffle": False, "report": False, "progress": False}
FIT_PATH = "fits/1__stationary.nc"


def damage_bytes(contents, draw):
    start = draw(st.integers(0, len(contents) - 1) | st.integers(len(contents) - 30, len(contents) - 1))
    stop = min(start + draw(st.sampled_from([1, 8, 512, 4096, len(contents)])), len(contents))
    flipped = bytes([contents[start] ^ (1 << draw(st.integers(0, 7)))])
    candidates = [
        contents[:start] + flipped + contents[start + 1 :],
        contents[:start] + bytes(stop - start) + contents[stop:],
        contents[:start],
        contents + bytes(stop - start),
    ]
    damaged = candidates[draw(st.integers(0, len(candidates) - 1))]
    assume(damaged != contents)
    return damaged


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return tw.fit(TRIALS, "stationary", out=tmp_path_factory.mktemp("intact"), **OPTIONS)


@settings(max_examples=300)
@given(data=st.data())
def test_load_detects_any_damage_to_a_fit(study, tmp_path_factory, data):
    directory = tmp_path_factory.getbasetemp() / "damaged"
    (directory / "fits").mkdir(parents=True, exist_ok=True)
    (directory / FIT_PATH).write_bytes(damage_bytes((study.folder / FIT_PATH).read_bytes(), data.draw))
    with pytest.raises(CorruptFitError, match="1__stationary"):
        tw.load(directory)


def zero_dataset_bytes(path, dataset, start=64, count=8):
    with h5py.File(path) as file:
        offset = file[dataset].id.get_offset()
    with path.open("r+b") as file:
        file.seek(offset + start)
        file.write(bytes(count))


def test_damage_after_loading_is_detected(study, tmp_path):
    loaded = tw.load(shutil.copytree(study.folder, tmp_path / "copy"))
    zero_dataset_bytes(loaded.folder / FIT_PATH, "trialwise/weighted_draws")
    with pytest.raises(CorruptFitError):
        _ = loaded.trajectories


@pytest.mark.parametrize("zeroed", [slice(4096), slice(20_000, 40_000), slice(-4096, None), slice(None)])
def test_resume_replaces_a_damaged_fit(study, zeroed, tmp_path):
    path = shutil.copytree(study.folder, tmp_path / "copy") / FIT_PATH
    contents = bytearray(path.read_bytes())
    contents[zeroed] = bytes(len(contents[zeroed]))
    assert contents != path.read_bytes()
    path.write_bytes(contents)
    resumed = tw.fit(TRIALS, "stationary", out=tmp_path / "copy", **OPTIONS)
    assert_frame_equal(resumed.trajectories, study.trajectories)


@pytest.mark.parametrize(
    ("model", "dataset", "start", "count"),
    [
        ("stationary", "trialwise/estimates", 64, 8),
        ("stationary", "trialwise/weighted_draws", 0, 512),
        ("stationary", "posterior/drift", 8, 8),
        ("stationary", "observed_data/rt", 64, 8),
        ("trend", "trialwise/estimates", 1024, 8),
        ("trend", "posterior/drift", 64, 4),
        ("mixture", "trialwise/estimates", 4096, 4096),
    ],
)
def test_format_1_damage_is_detected_from_redundancy(model, dataset, start, count, tmp_path):
    (tmp_path / "fits").mkdir()
    path = Path(shutil.copy(RELEASED / f"study/fits/1__{model}.nc", tmp_path / "fits"))
    assert len(tw.load(tmp_path)) == 1
    zero_dataset_bytes(path, dataset, start, count)
    with pytest.raises(CorruptFitError):
        tw.load(tmp_path)


@pytest.mark.parametrize(
    ("original", "damaged"),
    [(b'"log_evidence": -30.', b'"log_evidence": -20.'), (b'"values":[0,1,2,3,', b'"values":[0,1,3,3,')],
)
def test_changed_format_1_text_is_detected(original, damaged, tmp_path):
    (tmp_path / "fits").mkdir()
    contents = (RELEASED / "study" / FIT_PATH).read_bytes()
    (tmp_path / FIT_PATH).write_bytes(contents.replace(original, damaged))
    with pytest.raises(CorruptFitError):
        tw.load(tmp_path)


def test_zeroed_format_1_heap_is_detected_before_hdf5_reads_it(tmp_path):
    contents = bytearray((RELEASED / "study" / FIT_PATH).read_bytes())
    start = contents.index(b"GCOL") + 16
    contents[start : start + 512] = bytes(512)
    (tmp_path / "fits").mkdir()
    (tmp_path / FIT_PATH).write_bytes(contents)
    with pytest.raises(CorruptFitError):
        tw.load(tmp_path)


def test_damaged_forecast_is_recomputed(study, tmp_path):
    loaded = tw.load(shutil.copytree(study.folder, tmp_path / "copy"))
    expected = loaded.forecast(3, jobs=1).table
    (path,) = loaded.folder.glob("checks/forecast-*/*.json")
    document = json.loads(path.read_bytes())
    document["result"]["log_density"][0] += 1
    path.write_text(json.dumps(document))
    assert_frame_equal(loaded.forecast(3, jobs=1).table, expected)
