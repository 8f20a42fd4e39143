import gzip
import json
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyreadstat
import pytest
import rdata
import scipy.io
from hypothesis import given
from hypothesis import strategies as st

from trialwise.data import limits
from trialwise.data.read import read
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.suggestions import suggest_options
from trialwise.errors import InputError

TABLE = pd.DataFrame(
    {"subject": ["007", "007", "7", "7"], "rt": [0.5, np.nan, 1.25, 0.75], "correct": [1, 0, 0, 1]}
)
CLEAN = "subject,rt,correct\n007,0.5,1\n007,,0\n7,1.25,0\n7,0.75,1\n"


def assert_matches_table(trials):
    assert trials["subject"].tolist() == ["007", "007", "7", "7"]
    assert trials["trial"].tolist() == [1, 2, 1, 2]
    np.testing.assert_array_equal(trials["rt"], TABLE["rt"])
    np.testing.assert_array_equal(trials["correct"], [1, np.nan, 0, 1])


WRITERS = {
    "xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2),
    "parquet": TABLE.to_parquet,
    "json": lambda path: TABLE.to_json(path, orient="records"),
    "jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "rds": lambda path: rdata.write_rds(path, TABLE.astype({"subject": "category"})),
    "RData": lambda path: rdata.write_rda(path, {"trials": TABLE.astype({"subject": "category"}), "n": 3}),
    "sav": lambda path: pyreadstat.write_sav(TABLE, str(path)),
    "mat": lambda path: scipy.io.savemat(path, {"data": {name: TABLE[name].to_numpy() for name in TABLE}}),
    "array.mat": lambda path: scipy.io.savemat(path, {"data": TABLE.to_records(index=False), "size": [1, 2]}),
    **dict.fromkeys(["csv.gz", "csv.bz2", "csv.xz", "csv.zip"], TABLE.to_csv),
    "tsv": lambda path: TABLE.to_csv(path, sep="\t", na_rep="n/a"),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_identical_trials(tmp_path, suffix):
    WRITERS[suffix](tmp_path / f"trials.{suffix}")
    assert_matches_table(read(tmp_path / f"trials.{suffix}"))


def test_frames_are_read_and_left_unchanged():
    frame = TABLE.copy()
    for source in (frame, frame.convert_dtypes(), frame.set_index("subject"), pl.from_pandas(frame).lazy()):
        assert_matches_table(read(source, missing=-1))
    pd.testing.assert_frame_equal(frame, TABLE)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Flanker study, wave 2\nExported on Monday\n\n" + CLEAN,
        CLEAN.replace("\n7,1.25", "\n,,\n\n7,1.25") + ",,\n,,\n",
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", ",\n", 1),
        CLEAN.replace("\n", "\n,(s),-\n", 1),
        CLEAN.replace("\n", '\nWho,How fast,Right?\n{"ImportId":"a"},{"ImportId":"b"},{"ImportId":"c"}\n', 1),
        CLEAN + "Mean,0.83,0.5\nSD,0.38,0.58\n",
        CLEAN + "Total,2.5,2\nChecked on Monday\n",
        CLEAN.replace("\n7,1.25", "\nsubject,rt,correct\n7,1.25"),
        "subject rt correct\n1 007 0.5 1\n2 007 NA 0\n3 7 1.25 0\n4 7 0.75 1\n",
        "# subject RESPONSE rt correct\n\t007\t1\t0.5 1\n  007\t1 NA\t0\n\t7\t1\t1.25\t0\n\t7\t1\t.75\t1\n",
    ],
)
def test_text_variants_give_identical_trials(read_text, text):
    assert_matches_table(read_text(text))


def test_one_column_with_decimal_commas(read_text):
    assert read_text("rt\n0,5\n-0,75\n", signed_rt=True)["rt"].tolist() == [0.5, 0.75]


def test_columns_without_names_are_numbered(read_text):
    trials = read_text("1 0.5\n0  0.75\n", "s1.dat", choice="column1", rt="column2")
    assert trials.frame[["subject", "choice", "rt"]].to_numpy().tolist() == [["s1", 1, 0.5], ["s1", 0, 0.75]]


def test_text_heavy_first_row_is_not_a_header(read_text):
    text = "easy word left 1 0.5\nhard word left 0 0.6\neasy face left 1 0.7\n"
    assert read_text(text, "s1.dat", rt="column5")["rt"].tolist() == [0.5, 0.6, 0.7]


@pytest.mark.parametrize(("header", "rt"), [("", "column2"), ("# RESPONSE TIME\n", "TIME")])
def test_comment_lines_between_rows_are_skipped(read_text, header, rt):
    text = header + "1 0.5\n0 0.6\n# pause\n# second block\n1 0.7\n"
    assert read_text(text, "s1.dat", rt=rt)["rt"].tolist() == [0.5, 0.6, 0.7]
    with pytest.raises(InputError, match=f"line {6 + bool(header)}"):
        read_text(text + "1 -2\n", "s1.dat", rt=rt)


def test_large_cell_with_separators_and_line_breaks_is_parsed(read_text):
    cell = '"' + 'a;b; ""c"",\n' * 3 + "x; " * 50_000 + '"'
    assert read_text(f"rt,correct,gaze\n0.5,1,{cell}\n0.6,0,{cell}\n")["rt"].tolist() == [0.5, 0.6]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "a.csv is empty"),
        ("a.csv", "subject,rt,correct\n", "a.csv is empty"),
        ("a.csv", CLEAN + "7,0,5,1\n", "line 6: 4 cells under 3 column names"),
        ("a.csv", CLEAN + '7,"0.5,1\n', "line 6: a quotation mark is never closed"),
        ("a.csv", CLEAN + '7,0.5,"1', "line 6: a quotation mark is never closed"),
        ("a.csv", CLEAN + "7", "line 6: 1 cells under 3"),
        ("a.csv", "subject,rt,correct\nann,0.5,1\nann,0.6,1\nan", "line 4: 1 cells under 3"),
        ("a.edat3", "x", "E-DataAid"),
        ("a.csv.gz", CLEAN, "cannot be read"),
        ("a.zip", CLEAN, "ZIP archive"),
        ("a.csv", "rt,rt\n1,2\n", "two different columns named 'rt'"),
        ("a.dat", "block rt correct\n1 0.5 1\n1 0\n1 0.5 1\n", "line 3: 2 cells under 3"),
        ("a.json", json.dumps({"rt": [1]}), "not a list of records"),
        ("a.json", "[{", "cannot be read"),
        ("a.xlsx", CLEAN, "cannot be read"),
    ],
)
def test_faulty_files_raise(read_text, name, text, message):
    with pytest.raises(InputError, match=message):
        read_text(text, name)


def test_other_encodings_raise(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN, encoding="utf-32")
    with pytest.raises(InputError, match="not UTF-8, UTF-16 or Windows-1252"):
        read(tmp_path / "a.csv")


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory


def test_directory_is_read_in_natural_order(tmp_path):
    files = {"s10.csv": "rt,correct\n0.3,1\n", "s2.csv": "Correct;RT\n0;0,1\n1;0,2\n", "README.txt": "words"}
    trials = read(write_files(tmp_path, files))
    assert trials.frame[["subject", "file", "row", "rt"]].to_numpy().tolist() == [
        ["s2", "s2.csv", 0, 0.1],
        ["s2", "s2.csv", 1, 0.2],
        ["s10", "s10.csv", 0, 0.3],
    ]
    assert len(read([tmp_path, tmp_path / "s2.csv"])) == 3


def test_a_bids_data_set_joins_runs_and_skips_derivatives(tmp_path):
    names = [f"sub-01/func/sub-01_task-a_run-{run}_events.tsv" for run in (1, 2)]
    names += ["derivatives/" + names[0], "sub-02/ses-1/beh/sub-02_ses-1_task-a_beh.tsv", "participants.tsv"]
    write_files(tmp_path, dict.fromkeys(names, "onset\tresponse_time\n0\t0.5\n2\tn/a\n"))
    trials = read(tmp_path, rt="response_time", session="file")
    assert trials["subject"].tolist() == ["sub-01"] * 4 + ["sub-02"] * 2
    assert next(trials.by_subject())[1].session_starts().tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no data file"),
        ({"a.csv": "rt,error\n1,0\n", "b.csv": "rt,other\n1,0\n"}, "b.csv, `correct`: there is no column"),
        ({"a.csv": "rt\n1\n", "a.json": "[]"}, "several kinds of file"),
        ({"a.csv": "rt,error\n" + "0.5,0\n" * 60, "b.csv": "rt,error\n" + "500,0\n" * 5}, "b.csv.*mixed"),
    ],
)
def test_faulty_directories_raise(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read(write_files(tmp_path, files), correct="not error")


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_SUBJECTS", "MAX_TRIALS"])
def test_input_above_limit_raises(read_text, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(InputError, match="limit"):
        read_text(CLEAN)


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"rt\n" + b"0.5\n" * 1000))
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="uncompressed, which is the limit"):
        read(path)


@given(
    st.sampled_from(["Jürgen", "Ægir", "Ñ", "€5", "Zoé", "µs"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from([1, 3, 500]),
)
def test_subject_ids_are_decoded_in_every_encoding(tmp_path_factory, name, encoding, row_count):
    path = tmp_path_factory.getbasetemp() / "encoded.csv"
    path.write_text("subject,rt\n" + f"{name},0.5\n" * row_count, encoding=encoding)
    assert read(path).subjects == [name]


def test_several_sheets_of_trials_need_table(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as writer:
        for name, rt in {"first day": 0.5, "second": 0.7}.items():
            pd.DataFrame({"rt": [rt]}).to_excel(writer, sheet_name=name, index=False)
    with pytest.raises(InputError, match="`table='first day'` or `table='second'`"):
        read(path)
    assert read(path, table="second")["rt"].tolist() == [0.7]
    assert read(path, table=["second", "first day"]).subjects == ["a:second", "a:first day"]


def test_jatos_archive_joins_components(tmp_path):
    trials = json.dumps([{"rt": 500, "correct": True}] * 3)
    files = {"metadata.json": '{"data": []}'}
    for run, components in {2: ['{"age": 30}', trials, trials], 10: ["consent given", trials]}.items():
        for index, text in enumerate(components):
            files[f"study_result_{run}/comp-result_{run}{index}/data.txt"] = text
    archive = shutil.make_archive(tmp_path / "results", "zip", write_files(tmp_path / "export", files))
    result = read(archive)
    assert result["subject"].tolist() == ["study_result_2"] * 6 + ["study_result_10"] * 3
    assert result.source_paths == (archive,)


def test_file_without_outcomes_is_excluded_only_on_request(tmp_path):
    write_files(tmp_path, {"a.csv": CLEAN, "demographics.csv": "subject,age\n7,30\n", "a.mat": ""})
    with pytest.raises(InputError, match=r"demographics\.csv, `rt`: there is no column"):
        read(tmp_path)
    (suggestion,) = suggest_options(Rows(tmp_path))
    assert suggestion.options == {"where": "file != 'demographics.csv'"}
    assert_matches_table(suggestion.trials)


def test_a_value_that_equals_its_column_name_is_not_a_header(read_text):
    trials = read_text("rt,correct\n0.5,correct\n0.6,error\nrt,correct\n0.7,correct\n")
    assert trials["correct"].tolist() == [1, 0, 1]
    design = read_text("congruent\ncongruent\nincongruent\ncongruent\n", congruent="congruent")
    assert design["congruent"].tolist() == [1, 0, 1]
    assert read_text("rt\n0.5\nrt\n0.6\n")["rt"].tolist() == [0.5, 0.6]
