import pandas as pd
import pytest

from trialwise.data.read import read


def write_sessions(directory, names, **columns):
    """Write one file of subject `a` for each name. Each keyword gives a column's value in each file."""
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        constants = {column: values[index] for column, values in columns.items()}
        table = pd.DataFrame({"subject": "a", "rt": [0.5, 0.6], "position": index, **constants})
        table.to_csv(directory / name, index=False, sep="\t")
    return [directory / name for name in names]


def get_file_order(source):
    return read(source).table["position"].unique().tolist()


@pytest.mark.parametrize(
    "names",
    [
        ["pre.csv", "post.csv"],
        ["aPreTest.csv", "aTraining.csv", "aPostTest.csv", "aFollowUp.csv"],
        ["day1_pre.csv", "day1_post.csv", "day2_pre.csv", "day2_post.csv"],
        ["run2.csv", "run10.csv"],
    ],
)
def test_directories_and_wildcards_follow_the_names(tmp_path, names):
    paths = write_sessions(tmp_path, names)
    for source in (tmp_path, sorted(paths), tmp_path / "*.csv"):
        assert get_file_order(source) == list(range(len(names)))


def test_typed_order_is_kept_unless_post_precedes_pre(tmp_path):
    assert get_file_order(write_sessions(tmp_path, ["morning.csv", "evening.csv"])) == [0, 1]
    assert get_file_order(write_sessions(tmp_path, ["z.csv", "post.csv", "pre.csv"])) == [2, 0, 1]


@pytest.mark.parametrize(
    "columns",
    [
        {"date": ["2027-01-05_14h02.11.123", "2027-01-05_09h58.40.001"]},
        {"date": ["2026_Dec_01_0900", "2026_Oct_31_1652"]},
        {"datetime": ["Fri 01 Jan 2027 10:00:00 GMT", "Thu 31 Dec 2026 16:52:42 GMT"]},
        {
            "ExperimentName": "xx",
            "SessionDate": ["01-02-2027", "12-30-2026"],
            "SessionTime": ["09:00:00"] * 2,
        },
        {"trialcode": "xx", "latency": "11", "date": ["010727"] * 2, "time": ["13:05", "9:31"]},
    ],
)
def test_acquisition_time_overrides_the_names(tmp_path, columns):
    write_sessions(tmp_path, ["drug.csv", "placebo.csv"], **columns)
    assert get_file_order(tmp_path) == [1, 0]


@pytest.mark.parametrize("sidecar", ["sessions", "scans"])
def test_bids_acquisition_time(tmp_path, sidecar):
    times = {"drug": "2027-01-09T10:00:00", "placebo": "2027-01-02T10:00:00"}
    write_sessions(tmp_path, [f"sub-1/ses-{name}/func/sub-1_ses-{name}_task-a_events.tsv" for name in times])
    if sidecar == "sessions":
        rows = "".join(f"ses-{name}\t{time}\n" for name, time in times.items())
        (tmp_path / "sub-1/sub-1_sessions.tsv").write_text(f"session_id\tacq_time\n{rows}")
    for name, time in times.items() if sidecar == "scans" else ():
        text = f"filename\tacq_time\nfunc/sub-1_ses-{name}_task-a_bold.nii.gz\t{time}\n"
        (tmp_path / f"sub-1/ses-{name}/sub-1_ses-{name}_scans.tsv").write_text(text)
    assert get_file_order(tmp_path) == [1, 0]


@pytest.mark.parametrize(("numbers", "rows"), [([1, 2, 1, 2], [2, 3, 0, 1]), ([2, 1, 2, 1], [3, 2, 1, 0])])
def test_session_pre_precedes_post_within_a_table(numbers, rows):
    table = pd.DataFrame({"session": ["post", "post", "pre", "pre"], "n": numbers, "rt": 0.5})
    assert read(table, session="session", trial="n")["row"].tolist() == rows
