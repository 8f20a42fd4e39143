"""For any input table, `read` returns the correct trials or raises `InputError`."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trialwise.data.cells import convert_to_floats, parse_number
from trialwise.data.coding_summary import describe_coding
from trialwise.data.diagnostics import describe_excluded_rows, list_warning_messages, summarize_subjects
from trialwise.data.read import read
from trialwise.data.reading.rows import Rows
from trialwise.data.reading.suggestions import suggest_options
from trialwise.errors import InputError

EXAMPLE_COUNT = 100


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "trials.csv"


def write_random_study(rng, path, fault=None):
    """Save a random study in a random CSV dialect. Return its true columns and the options that read it."""

    def choose(*items):
        return items[rng.integers(len(items))]

    count = rng.integers(12, 40)
    subjects = np.sort(rng.choice(["007", "7", "NA", "Zoë", "1e3", "O'Neil"], count))
    times = rng.integers(200, 3000, count) / 1000
    times[1:][rng.random(count - 1) < 0.1] = np.nan
    correct = np.where(np.isnan(times), np.nan, rng.integers(0, 2, count))
    separator = choose(",", ";", "\t", "|", " ")
    blank = choose("NA", "n/a", "NaN", "-1", "" if separator != " " else "null")
    scale, decimal = choose(1, 1000), choose(".", "." if separator == "," else ",")
    words = choose(("0", "1"), ("False", "TRUE"), ("error", "Correct"), ("0.0", "1.0"))
    columns = {
        "subject": list(subjects),
        "rt": [blank if np.isnan(t) else f"{t * scale:g}".replace(".", decimal) for t in times],
        "correct": [words[int(c == 1)] for c in correct],
    }
    for row in np.flatnonzero(np.isnan(times) & (subjects != "NA"))[::2]:  # NA throughout is a blank row
        columns["correct"][row] = blank
    if choose(True, False):
        columns["note"] = [choose("a, b", "c; d", "e f", 'say "g"', "1:3", "x") for _ in times]
    if fault:
        columns[fault[0]][0] = fault[1]
    names = list(rng.permutation(list(columns)))
    pad = choose("", "", " ") if separator != " " else ""
    text = io.StringIO()
    text.write(choose("", "\ufeff") + choose("", "", "Wave 2, day 1\n\n", "# saved on Monday\n"))
    writer = csv.writer(
        text,
        delimiter=separator,
        lineterminator=choose("\n", "\r\n"),
        quoting=choose(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
    )
    writer.writerow([choose(name, name.upper()) + pad for name in names])
    for row in zip(*(columns[name] for name in names), strict=True):
        writer.writerow([cell + pad for cell in row])
        if rng.random() < 0.05:
            writer.writerow(choose([], [] if separator == " " else [""] * len(names)))
    path.write_bytes(text.getvalue().encode())
    return (subjects, times, correct), {"missing": ["-1"] if blank == "-1" else []}


@settings(max_examples=EXAMPLE_COUNT)
@given(st.integers(0, 2**32))
def test_every_dialect_gives_the_true_trials(path, seed):
    (subjects, times, correct), options = write_random_study(np.random.default_rng(seed), path)
    trials = read(path, **options)
    assert trials["subject"].tolist() == subjects.tolist()
    np.testing.assert_allclose(trials["rt"], times, rtol=1e-12)
    np.testing.assert_array_equal(trials["correct"], correct)


FAULTS = [("rt", "slow"), ("rt", "-5"), ("rt", "0"), ("rt", "1.2.3"), ("correct", "2"), ("correct", "left")]


@settings(max_examples=EXAMPLE_COUNT // 2)
@given(st.integers(0, 2**32), st.sampled_from(FAULTS))
def test_a_faulty_cell_is_named_in_every_dialect(path, seed, fault):
    _, options = write_random_study(np.random.default_rng(seed), path, fault)
    with pytest.raises(InputError, match=rf"(?i)trials.csv, line \d+, column '{fault[0]}': '?{fault[1]}"):
        read(path, **options)


NAMES = "subject rt RT correct choice response stimulus id trial error file onset trial_type a.thisN a.rt"
CELLS = ["", " ", "NA", "None", "0", "1", "1", "2", "-1", "0.5", "0,7", "640", "1e999", "a", "True", "rt"]
VALUES = [*CELLS, None, np.nan, 0, 1, -1, 0.5, 700, np.inf, True, [1], 10**30, pd.Timestamp(0)]
OPTIONS = [
    *({name: "a"} for name in ("subject", "rt", "correct", "choice", "stimulus", "cue", "session", "trial")),
    *({name: "a != 1"} for name in ("where", "ignore", "correct", "condition", "reward", "stimulus")),
    *({"upper": 1}, {"missing": -1}, {"missing": "a=1"}, {"signed_rt": True}, {"deadline": 0.6}),
]


def assert_consistent(source, options):
    try:
        rows = Rows(source)
        total = len(rows.sources[0].cells)
        trials = suggest_options(rows)[0].trials if options is None else read(source, **options)
    except InputError as error:
        assert str(error).endswith((".", "?"))
        return
    assert sorted([*trials["row"], *trials.left_out["row"]]) == list(range(total))
    assert len(trials.table) == len(trials)
    assert (trials.frame.groupby("subject")["trial"].diff().dropna() > 0).all()
    for name in {"rt", "correct", "choice"} & set(trials.frame):
        assert (np.isfinite(trials[name]) == ~trials["missed"]).all()
        assert (trials[name][~trials["missed"]] >= (1e-300 if name == "rt" else 0)).all()
    assert summarize_subjects(trials)["trials"].sum() == len(trials)
    assert all([describe_coding(trials), *list_warning_messages(trials), *describe_excluded_rows(trials)])


@settings(max_examples=2 * EXAMPLE_COUNT)
@given(st.integers(0, 2**32))
def test_any_table_gives_consistent_trials_or_input_error(path, seed):
    rng = np.random.default_rng(seed)
    as_file, count = rng.random() < 0.5, rng.integers(1, 8)
    table = pd.DataFrame()
    for name in ["a", *rng.choice(NAMES.split(), rng.integers(0, 4), replace=False)]:
        cells = CELLS if as_file else VALUES
        table[str(name)] = [cells[i] for i in rng.choice(rng.integers(len(cells), size=2), count)]
    options = {name: value for i in rng.integers(len(OPTIONS), size=2) for name, value in OPTIONS[i].items()}
    if as_file:
        table.to_csv(path, index=False)
    assert_consistent(path if as_file else table, options if rng.random() < 0.7 else None)


@settings(max_examples=EXAMPLE_COUNT)
@given(st.lists(st.sampled_from(["rt", "correct", "0.5", "1", *'\n\n\r,,;\t "#é\0']), max_size=25))
def test_any_text_gives_consistent_trials_or_input_error(path, pieces):
    path.write_bytes("".join(pieces).encode())
    assert_consistent(path, {})


@given(st.lists(st.text("019.,-−+eEinf_ ", max_size=5) | st.floats().map(repr), min_size=1))
def test_scalar_and_vector_number_parsers_agree(texts):
    np.testing.assert_array_equal(
        convert_to_floats(pd.Series(texts, dtype="string")), list(map(parse_number, texts))
    )
