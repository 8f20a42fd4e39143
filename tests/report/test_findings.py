from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import special

import trialwise as tw
from trialwise.analysis.group import compare
from trialwise.models.binding import bind_model
from trialwise.report import findings
from trialwise.report.contents import ModelMethodInfo


@pytest.mark.parametrize(
    ("leads", "expected"),
    [
        ([9] * 12, "for all 12 subjects. Random-effects model selection favours a"),
        ([9, 9], "a is the most probable model for both subjects. Random-effects model selection is inconc"),
        ([9, 9, -9], "a for 2, b for 1. Random-effects model selection is inconclusive"),
    ],
)
def test_a_population_winner_requires_enough_subjects(leads, expected):
    rows = [
        (str(k), model, sign * lead / 2, special.expit(sign * lead))
        for k, lead in enumerate(leads)
        for model, sign in {"a": 1, "b": -1}.items()
    ]
    evidence = pd.DataFrame(rows, columns=["subject", "model", "log_evidence", "probability"])
    assert expected in findings.describe_model_comparison(evidence, compare(evidence))


@pytest.mark.parametrize(
    ("model", "changed", "expected_count"), [("a", True, 1), ("b", True, 0), ("a", None, 0)]
)
def test_an_ignored_condition_qualifies_only_its_own_models_change(model, changed, expected_count):
    contents = SimpleNamespace(
        change=pd.DataFrame({"subject": "1", "model": model, "changed": pd.array([changed], "boolean")}),
        flags=pd.DataFrame({"subject": ["1"], "model": "a", "flag": "ignored-condition", "about": "size"}),
    )
    assert findings.describe_ignored_conditions(contents).count("omits size") == expected_count


@pytest.mark.parametrize(("published", "expected"), [(True, False), (False, True)])
def test_published_priors_are_not_said_to_follow_the_time_scale(published, expected):
    trials = tw.read(pd.DataFrame({"subject": 1, "rt": [0.5, 0.6, 0.7] * 5, "correct": [1, 0, 1] * 5}))
    bound = bind_model(tw.preset("levy", as_published=published).replace(lapse=0), trials)
    assert ModelMethodInfo(None, None, None, bound).follows_time_scale == expected


@pytest.mark.parametrize(
    ("changed", "expected_prefix", "expected_suffix"),
    [
        ([None], "The permutation test was not run.", "evidence of change."),
        ([False, False], "The permutation test gives no evidence", "in any subject."),
        ([True], "The parameters changed: in", "exceeds 150."),
        ([True, True], "The parameters changed in both subjects:", "exceeds 150."),
        ([True, False], "The parameters changed in 1 of 2 subjects:", "no evidence of change in s1."),
        ([True, True, True, None], "The parameters changed in all 3", "1 subject could not be tested."),
    ],
)
def test_change_verdict_counts_subjects(changed, expected_prefix, expected_suffix):
    subjects = [f"s{index}" for index in range(len(changed))]
    table = pd.DataFrame({"subject": subjects, "changed": pd.array(changed, "boolean"), "shuffles": 3})
    text = findings.describe_change_test(table)
    assert text.startswith(expected_prefix)
    assert text.endswith(expected_suffix)


@pytest.mark.parametrize(
    ("probability", "expected"),
    [
        (0.9, "(0.90). Its Bayes factor against a is 9. That does not rule out a (0.10)."),
        (0.99, "(0.99). Its Bayes factor against a is 99."),
        (0.99998, "(above 0.99). Its Bayes factor against a is above 10^4."),
    ],
)
def test_a_close_second_model_is_named(probability, expected):
    evidence = pd.DataFrame(
        {"subject": "1", "model": ["a", "b"], "probability": [1 - probability, probability]}
    )
    text = findings.describe_model_comparison(
        evidence.assign(log_evidence=np.log(evidence["probability"])), None
    )
    assert text == f"b has the highest posterior model probability {expected}"


def test_misfit_verdict_names_the_largest_miss_relative_to_its_interval():
    columns = ["condition", "level", "measure", "statistic", "observed", "q05", "median", "q95"]
    rows = [
        ("size", "2", "rt", "q10", 0.35, 0.29, 0.3, 0.31),
        ("size", "2", "rt", "q90", 1.5, 0.8, 1.0, 1.2),
        ("size", "2", "correct", "mean", 0.9, 0.8, 0.85, 0.95),
    ]
    table = pd.DataFrame(rows, columns=columns)
    assert findings.describe_misfit({"conditions": table, "residuals": table}) == (
        "The simulations deviate from the data. The 90% predictive intervals cover 1 of 3 summary "
        "statistics. The largest discrepancy is in the 10% quantile of response times where size is 2: "
        "0.35 s observed, 0.3 s predicted. The residuals of response times are autocorrelated."
    )
    assert findings.describe_misfit({"conditions": table[2:]}) == (
        "The simulations broadly reproduce the data. The 90% predictive intervals cover 1 of 1 summary "
        "statistic."
    )


def test_forecast_verdict_ranks_models_by_log_density():
    predictions = pd.DataFrame(
        {
            "subject": ["1", "2"] * 3,
            "model": list("aabbcc"),
            "log_density": [-2.0, -2.0, -1.0, -1.0, -1.1, -1.3],
            "pit": [0.5, 0.5, 0.5, 0.99, 0.5, 0.5],
        }
    )
    assert findings.describe_forecasts(predictions) == (
        "b has the highest mean log predictive density, and its 90% predictive intervals cover 50% of the "
        "outcomes. It exceeds c by 0.200 per trial (standard error 0.100), and a by 1.000."
    )
