"""The verdicts on a pooled study follow its evidence and Bayes factors, and allow for their errors."""

import pandas as pd
import pytest

from trialwise.report.population import PopulationSummary


def build_summary(lead=10.0, error=0.1, terms=()):
    evidence = pd.DataFrame(
        {"model": ["a", "b"], "log_evidence": [0.0, lead], "error": error, "subjects": 12, "flags": ""}
    )
    columns = ["parameter", "log_bayes_factor", "log_bayes_factor_error"]
    return PopulationSummary(
        pd.DataFrame(list(terms), columns=columns).assign(model="b", kind="term"), evidence, {}
    )


@pytest.mark.parametrize(("lead", "error", "is_decided"), [(13, 0.1, True), (2, 0.1, False), (5, 2, False)])
def test_runner_up_is_ruled_out_only_by_a_lead_beyond_its_error(lead, error, is_decided):
    text = build_summary(lead, error).describe_model_comparison()
    assert text.startswith("b has the highest") and f"log Bayes factor against a is {lead:.1f}" in text
    assert ("does not rule out a" not in text) == is_decided


def test_terms_are_sorted_by_their_evidence():
    terms = [
        ("term(v ~ x)", 4.0, 0.1),
        ("term(v ~ y)", -3.5, 0.1),
        ("term(v ~ z)", 1.0, 0.1),
        ("term(a ~ x)", 6.0, 4),
    ]
    assert build_summary(terms=terms).describe_terms() == (
        "Evidence for an effect: v ~ x (4.0). Evidence against an effect: v ~ y (-3.5). "
        "Inconclusive: a ~ x (6.0); v ~ z (1.0). The numbers are natural log Bayes factors under b."
    )
