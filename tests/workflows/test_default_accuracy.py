import pandas as pd
import pytest

import trialwise as tw
from trialwise.engines.options import MAX_ACCURACY, compute_default_accuracy
from trialwise.errors import InputError

SERIAL_OPTIONS = {"jobs": 1, "progress": False}
FILE_OPTIONS = {"pictures": False, "shuffle": False, "report": False}


@pytest.fixture(scope="module")
def trials():
    tables = [tw.simulate("stationary", trials=count, seed=1).assign(subject=count) for count in (100, 4000)]
    return tw.read(pd.concat(tables)[["subject", "rt", "correct"]])


@pytest.mark.parametrize(
    ("trial_count", "expected"), [(1, 0.2), (1000, 0.2), (8000, 0.57), (10**8, MAX_ACCURACY)]
)
def test_default_accuracy_grows_with_the_square_root_of_the_trial_count(trial_count, expected):
    assert compute_default_accuracy(trial_count) == expected


@pytest.mark.parametrize(("accuracy", "expected"), [(None, [0.2, 0.4]), (0.2, [0.2, 0.2])])
def test_only_the_default_accuracy_depends_on_the_trial_count(trials, accuracy, expected):
    study = tw.fit(trials, "stationary", accuracy=accuracy, **SERIAL_OPTIONS)
    assert [study[subject, "stationary"].options.accuracy for subject in (100, 4000)] == expected


def test_fingerprint_has_the_resolved_accuracy(trials, tmp_path):
    options = SERIAL_OPTIONS | FILE_OPTIONS | {"out": tmp_path}
    tw.fit(trials, "stationary", **options)
    modification_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("fits/*.nc")}
    tw.fit(trials, "stationary", **options)
    assert len(modification_times) == 2
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    with pytest.raises(InputError, match="subject '4000' that differs in its options"):
        tw.fit(trials, "stationary", accuracy=0.2, **options)
