import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialwise.storage.store import ResultStore


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table.csv"


def write_csv(frames, path):
    ResultStore(path.parent, "study").write_table(path.name, frames)


def write_and_parse(frames, path):
    write_csv(frames, path)
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_each_dtype_is_formatted(path):
    frame = pd.DataFrame(
        {
            "subject": ["007", "NA", None],
            "model": pd.Categorical(["nan", None, "Lévy, inf"]),
            "row": pd.array([-1, None, 2**62 + 1], dtype="Int64"),
            "changed": [True, False, True],
            "value": [-1000000.123449, np.nan, -np.inf],
            "mean": np.array([0.1, 1 / 3, 1e-30], dtype=np.float32),
        },
        index=[5, 5, 1],
    )
    assert write_and_parse(frame, path) == [
        ["subject", "model", "row", "changed", "value", "mean"],
        ["007", "nan", "-1", "TRUE", "-1000000.1234", "0.1"],
        ["NA", "", "", "FALSE", "", "0.3333333"],
        ["", "Lévy, inf", str(2**62 + 1), "TRUE", "-Inf", "1e-30"],
    ]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-1+1", "-1\n=2", "@SUM(A1)", "\t=1", "\r=1", '=F("a",1)'])
def test_formulas_stay_text_in_cells_and_headers(text, path):
    assert write_and_parse(pd.DataFrame({text: [text]}), path) == [["'" + text], ["'" + text]]


@pytest.mark.parametrize("text", ["-1", "+2", "-.5", "-1.5e-3", "a=b"])
def test_plain_numbers_and_text_are_untouched(text, path):
    assert write_and_parse(pd.DataFrame({text: [text]}), path) == [[text], [text]]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text('aé ,;"\n\r%'), st.floats(allow_nan=False)), min_size=1))
def test_text_round_trips_exactly_and_numbers_to_seven_digits(path, rows):
    rows = [("s" + text, number) for text, number in rows]
    parsed = write_and_parse(pd.DataFrame(rows), path)[1:]
    for (text, number), (parsed_text, parsed_number) in zip(rows, parsed, strict=True):
        assert parsed_text == text
        assert float(parsed_number) == pytest.approx(number, rel=5.1e-7, abs=0)
        assert float(parsed_number) == pytest.approx(number, rel=0, abs=1e-4)


def test_missing_value_in_a_single_column_keeps_its_row(path):
    write_csv(pd.DataFrame({"rt": [1.0, np.nan, 2.0]}), path)
    assert pd.read_csv(path)["rt"].isna().tolist() == [False, True, False]


def test_stream_of_frames_equals_one_table(path):
    frame = pd.DataFrame({"row": np.arange(45_000), "mean": np.geomspace(1e-3, 1e7, 45_000)})
    expected = write_and_parse(frame, path)
    assert len(expected) == 45_001
    assert write_and_parse((frame[a:b] for a, b in [(0, 0), (0, 7), (7, None)]), path) == expected


def test_stream_with_changing_columns_keeps_the_existing_file(path):
    write_csv(pd.DataFrame({"old": [1]}), path)
    with pytest.raises(ValueError, match="differ in columns"):
        write_csv([pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]})], path)
    assert path.read_text() == "old\n1\n"
