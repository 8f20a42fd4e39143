"""The HTML that trials, models, studies and fits display in a notebook."""

import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.formatters import DisplayFormatter

import trialwise as tw
from trialwise.notebook_html import MAX_COLUMNS, MAX_ROWS, Table, render_html
from trialwise.results.flags import Flag

MARKUP = "<i>$a$ \\(b\\)"
TAGS = {"div", "p", "strong", "em", "code", "table", "thead", "tbody", "tr", "th", "td"}


def parse_html(html):
    """Return the root element, after checking that no text has become markup or is left to MathJax."""
    root = ElementTree.fromstring(html)
    assert {element.tag for element in root.iter()} <= TAGS
    assert not re.search(r"[$\\]", re.sub("<code>[^<]*</code>", "", html))
    return root


def get_text(element):
    return "".join(element.itertext())


def parse_tables(value):
    tables = parse_html(value._repr_html_()).iter("table")
    return [[list(map(get_text, row)) for row in table.iter("tr")] for table in tables]


@given(st.text("a<>&\"'$\\/;é中", min_size=1))
def test_text_stays_text_in_every_position(text):
    root = parse_html(render_html(text, [text, Table(text, pd.DataFrame({text: [text]}))]))
    assert get_text(root) == text * 5


def test_large_table_is_truncated_and_says_so():
    frame = pd.DataFrame([["x" * 10_000] * (MAX_COLUMNS + 1)] * (MAX_ROWS + 5))
    html = render_html("x" * 10_000, ["x" * 10_000, Table("", frame)])
    assert "5 more rows and 1 more column<" in html
    assert len(html) < 100_000


def test_trials_show_each_subjects_scored_trials():
    table = pd.DataFrame(
        {"subject": "007", "rt": [0.4, 0.6, None, 5.0, 0.9], "correct": [1, 0, None, 0, 1], MARKUP: 1}
    )
    trials = tw.read(table, ignore="rt > 4")
    assert parse_tables(trials)[0][1] == ["007", "5", "4", "1", "0.667", "0.600"]
    assert MARKUP in get_text(parse_html(trials._repr_html_()))


def test_trials_without_outcomes_show_counts():
    assert parse_tables(tw.read(pd.DataFrame({"subject": [1, 1, 2], "x": [1, 2, 3]})))[0][1][:2] == ["1", "2"]


def test_model_omits_defaults():
    drift = tw.By("kind", {"word": tw.RandomWalk(sigma=0.1), "nonword": 2.0})
    model = tw.Model(tw.Diffusion(), drift=drift, threshold=tw.Regression("x") + tw.RandomWalk(), lapse=0)
    _, *rows = parse_tables(model)[0]
    assert [name for name, _ in rows] == ["drift", "threshold", "lapse"]
    assert "{'word': RandomWalk(sigma=0.1), 'nonword': 2.0}" in rows[0][1]
    assert "Regression(formula='x'), RandomWalk()" in rows[1][1]
    assert "None" not in model._repr_html_()
    assert parse_tables(model.replace(drift=tw.Normal(2, 1.5)))[0][1] == ["drift", "Normal(2, 1.5)"]


def test_study_shows_the_evidence_and_the_best_model(study):
    header, *rows = parse_tables(study)[0]
    assert header == ["subject", "best model", "probability", "free", "fixed"]
    for subject, best_model, _, *values in rows:
        expected = {fit.name: fit.log_evidence for fit in study.fits(subject)}
        assert list(map(float, values)) == pytest.approx(list(expected.values()), abs=0.051)
        assert best_model == max(expected, key=expected.get)


def test_fit_states_its_model_unless_its_code_is_not_loaded(table, user_model_path, tmp_path):
    trials = table[table["subject"] == table["subject"].iloc[0]]
    options = {"jobs": 1, "pictures": False, "shuffle": False, "report": False}
    study = tw.fit(trials, f"{user_model_path}:level", out=tmp_path / "study", **options)
    assert ["level ~ Normal(0, 1)", ""] in parse_tables(study["1", "level"])[-1]
    inert_tables = parse_tables(tw.load(tmp_path / "study")["1", "level"])
    assert inert_tables == parse_tables(study["1", "level"])[:-1]


def test_users_names_stay_text(table):
    trials = table.assign(subject=MARKUP, level=[MARKUP, "0"] * (len(table) // 2)).drop(columns="trial")
    model = tw.Model(tw.Diffusion(), drift=tw.By("level"), threshold=1.4, nondecision=0.2)
    study = tw.fit(trials, {MARKUP: model, "subject": model}, jobs=1)
    header, row = parse_tables(study)[0]
    assert header[-2:] == [MARKUP, "subject"]
    assert row[0] == MARKUP
    assert f"drift[{MARKUP}]" in [row[0] for row in parse_tables(study[MARKUP, MARKUP])[0]]
    assert "<i>$a$" in parse_tables(model.replace(drift=tw.Regression("`<i>$a$`")))[0][1][1]


def test_huge_study_displays_briefly_without_opening_a_fit(study, tmp_path):
    subjects = [f"s{index}" for index in range(5000)]
    record = replace(study.records["1", "free"], flags=(Flag("misfit", "a", ""), Flag("misfit", "b", "")))
    records = {(subject, model): record for subject in subjects for model in study.models}
    del records["s0", "fixed"]
    huge = tw.Study(tmp_path, replace(study.manifest, subjects=subjects), records, {})
    bundle, _ = DisplayFormatter().format(huge)
    assert bundle["text/plain"].startswith("Study of 5,000 subjects and 2 models")
    assert len(bundle["text/html"]) < 10_000
    assert "4,980 more rows" in bundle["text/html"]
    assert "1 fit failed" in bundle["text/html"]
    assert parse_tables(huge)[1][1][:2] == ["misfit", "9,999"]


def test_small_study_keeps_its_text_form_in_ipython(study):
    assert DisplayFormatter().format(study)[0]["text/plain"] == repr(study)


def test_released_studies_display_and_pooled_ones_lead_with_the_population():
    manifests = sorted((Path(__file__).parents[1] / "released").rglob("study.json"))
    studies = [tw.load(path.parent) for path in manifests]
    assert any(study.manifest.pooling for study in studies)
    for study in studies:
        assert parse_tables(study)[0][0][0] == ("model" if study.manifest.pooling else "subject")
        assert study.models[0] in get_text(parse_html(next(iter(study))._repr_html_()))
