"""The summary names regression effects and contrasts, and omits what the models cannot show."""

import html
import re

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.report.effects import EFFECT_COLUMNS, average_effects, describe_effects
from trialwise.study.subject_effects import build_effect_table

OPTIONS = {"draws": 50, "jobs": 1, "progress": False}
SLOPES = {"a": 0.5, "b": 1.5, "c": 4.0}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"subject": np.repeat(list(SLOPES), 80), "load": ["low", "high"] * 120})
    table["x"] = rng.normal(size=240) + (table["load"] == "high")
    return table.assign(y=table["subject"].map(SLOPES) * table["x"] + rng.normal(0, 0.5, 240))


def build_effects(*rows):
    return pd.DataFrame(
        [
            (subject, "", family, label, "log", mean, sd, mean - 2 * sd, mean + 2 * sd)
            for subject, family, label, mean, sd in rows
        ],
        columns=EFFECT_COLUMNS,
    )


def read_report_text(study):
    page = study.report(jobs=1, progress=False).read_text(encoding="utf-8")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.split("</style>")[1])).split())


def test_only_the_clearest_credible_effect_of_a_family_is_named():
    effects = build_effects(
        ("1", "f", "A", -0.5, 0.1), ("1", "f", "B", -1.25, 0.1), ("1", "g", "C", 3.0, 1.2)
    )
    assert describe_effects(average_effects(effects), 1)[1] == ["B: −1.25 [−1.45, −1.05] on the log scale."]
    text, (sentence,) = describe_effects(average_effects(effects[2:]), 1)
    assert text.startswith("No effect's sign") and sentence.startswith("C: 3 ")


def test_mean_over_subjects_has_the_sd_of_independent_posteriors():
    effects = average_effects(build_effects(("1", "f", "A", 5.0, 0.6), ("2", "f", "A", -3.0, 0.8)))
    assert effects[["mean", "sd"]].to_numpy().tolist() == [[1.0, pytest.approx(0.5)]]
    assert "positive in 1 and negative in 1 of 2 subjects" in describe_effects(effects, 2)[1][0]


def test_heterogeneous_slopes_are_named_and_change_is_not_discussed(table, tmp_path):
    model = tw.Model(tw.Gaussian(scale=3), mean=tw.Regression("x"))
    trials = tw.read(table, condition="load", where="x < 10", ignore="x > 9")
    study = tw.fit(trials, model, out=tmp_path, pictures=False, report=False, **OPTIONS)
    # The imbalance of x over the levels of load is no effect of load.
    (effect,) = build_effect_table(study).itertuples()
    assert effect.mean == pytest.approx(np.mean(list(SLOPES.values())), abs=0.1)
    report_text = read_report_text(study)
    for text in " ".join(repr(study).split()), report_text:
        assert re.search(r"Coefficient mean.x: [\d.]+ \[.*?\]; credibly positive in 3 of 3 subjects", text)
        assert "where x < 10" in text and "where x > 9" in text
        assert not re.search("change|permutation", text, re.IGNORECASE)
    assert "mean load " in report_text and "sd load " not in report_text


@pytest.mark.parametrize("term", [tw.By("load"), tw.Regression("0 + C(load)")])
def test_cell_means_are_contrasted_with_an_interval_for_one_subject(table, term, tmp_path):
    rows = table[table["subject"] == "c"]
    model = tw.Model(tw.Gaussian(scale=10), mean=term)
    study = tw.fit(
        tw.read(rows, condition="load"), model, out=tmp_path, pictures=False, report=False, **OPTIONS
    )
    (effect,) = build_effect_table(study).itertuples()
    level, reference = re.fullmatch(r"Difference in mean \(load (\w+) minus (\w+)\)", effect.label).groups()
    means = rows.groupby("load")["y"].mean()
    assert effect.q05 < means[level] - means[reference] < effect.q95
    assert re.search(rf"mean load {level} {reference}( −?[\d.]+){{4}}", read_report_text(study))
