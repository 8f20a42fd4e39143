import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from trialwise.analysis.group import compare, compare_conditions, compare_groups
from trialwise.errors import InputError


def build_table(values, prefix="s"):
    rows = [(f"{prefix}{i}", f"m{k}", value) for (k, i), value in np.ndenumerate(np.array(values, float))]
    return pd.DataFrame(rows, columns=["subject", "model", "log_evidence"])


def build_certain_table(models, model_count, prefix="s"):
    """Return evidence that favours each subject's model by 50 nats."""
    return build_table(50 * np.eye(model_count)[models].T, prefix)


def stack_tables(column, *tables):
    return pd.concat([table.assign(**{column: level}) for level, table in enumerate(tables)])


def approx(expected):
    return pytest.approx(np.array(expected), rel=0, abs=1e-6)


@pytest.fixture(scope="module")
def reference(reference_directory):
    return json.loads((reference_directory / "group_bms.json").read_text())


@pytest.mark.parametrize("number", range(8))
def test_reference_cases(reference, number):
    case = reference["cases"][number]
    toolbox, quadrature = case["toolbox"], case["quadrature"]
    if "families" in case:
        families = {f"f{g}": [f"m{k}" for k in members] for g, members in enumerate(case["families"])}
        result = compare(build_table(case["log_evidence"]), families=families)
        assert result.families["count"].to_numpy() == approx(toolbox["family_counts"])
        assert result.families["frequency"].to_numpy() == approx(toolbox["family_expected_frequencies"])
        for column in ("exceedance", "protected_exceedance"):
            assert result.families[column].to_numpy() == approx(quadrature[f"family_{column}"])
        null, risk = quadrature["exact_null_log_evidence"], quadrature["bor_with_exact_null"]
    else:
        prior = {f"m{k}": count for k, count in enumerate(case["prior_counts"])}
        result = compare(build_table(case["log_evidence"]), prior_count=prior)
        assert result.models["protected_exceedance"].to_numpy() == approx(quadrature["protected_exceedance"])
        null, risk = toolbox["null_log_evidence"], toolbox["bor"]
    assert result.models["count"].to_numpy() == approx(toolbox["posterior_counts"])
    assert result.models["frequency"].to_numpy() == approx(toolbox["expected_frequencies"])
    assert result.models["exceedance"].to_numpy() == approx(quadrature["exceedance"])
    assert result.attributions["probability"].to_numpy() == approx(
        np.transpose(toolbox["attributions"]).ravel()
    )
    assert [result.free_energy, result.null_free_energy] == approx([toolbox["free_energy"], null])
    assert result.omnibus_risk == approx(risk)


def test_reference_between_conditions(reference):
    case = reference["extras"]["between_conditions"]
    result = compare_conditions(
        stack_tables("condition", *map(build_table, case["log_evidence_by_condition"])), prior_count=0.5
    )
    # The reference stopped its iteration early, so its own tolerance of 0.02 on counts applies.
    expected = case["toolbox_default_stopping"]["counts_same_different"]
    assert result.hypotheses["count"].tolist() == pytest.approx(expected, abs=0.02)
    for column in ("exceedance", "protected_exceedance"):
        assert result.hypotheses[column][0] == pytest.approx(case["quadrature"][f"{column}_same"], abs=1e-4)


def test_reference_between_groups(reference):
    case = reference["extras"]["between_groups"]
    result = compare_groups(
        stack_tables("group", *map(build_table, case["log_evidence_by_group"], "ab", strict=True))
    )
    assert result.probability_same == approx(case["toolbox"]["probability_same_frequencies"])


def test_certain_subjects_give_the_conjugate_answer():
    result = compare(build_certain_table([0, 0, 0, 1], 2))
    risk = (1 / 16) / (1 / 16 + special.beta(4, 2))
    assert result.omnibus_risk == approx(risk)
    assert result.models.to_dict("list") == {
        "model": ["m0", "m1"],
        "count": approx([4, 2]),
        "frequency": approx([2 / 3, 1 / 3]),
        "exceedance": approx([26 / 32, 6 / 32]),
        "protected_exceedance": approx((1 - risk) * np.array([26, 6]) / 32 + risk / 2),
        "summed_log_evidence": approx([150, 50]),
        "log10_bayes_factor": approx([0, -100 / np.log(10)]),
    }
    assert result.attributions.iloc[-1].tolist() == ["s3", "m1", approx(1)]
    assert "m0  4.000      0.667" in repr(result)


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(2, 6), st.integers(1, 30))
def test_only_differences_within_a_subject_matter(seed, models, subjects):
    rng = np.random.default_rng(seed)
    values = rng.normal(0, 2, (models, subjects))
    expected = compare(build_table(values)).models.set_index("model").iloc[:, :4]
    shifted = build_table(values + rng.normal(-1e6, 1e3, subjects)).sample(frac=1, random_state=seed)
    probabilities = build_table(special.softmax(values, axis=0)).rename(
        columns={"log_evidence": "probability"}
    )
    for table in (shifted, probabilities):
        result = compare(table).models.set_index("model").loc[expected.index, expected.columns]
        assert result.to_numpy() == approx(expected)


def test_a_probability_of_zero_rules_a_model_out_for_that_subject():
    table = build_certain_table([0, 0, 0, 1], 3)
    result = compare(table.assign(probability=table["log_evidence"] / 50, log_evidence=np.nan))
    assert result.models["count"].tolist() == approx([4, 2, 1])
    assert result.omnibus_risk == approx(compare(table).omnibus_risk)
    assert result.models[["summed_log_evidence", "log10_bayes_factor"]].isna().all(axis=None)


def test_tied_evidence_has_no_winner():
    result = compare(build_table(np.full((4, 50), -1e6)))
    assert result.models[["frequency", "exceedance", "protected_exceedance"]].to_numpy() == approx(
        [[0.25] * 3] * 4
    )
    assert not result.flags


def test_tied_evidence_favours_no_family_and_no_hypothesis():
    tied = build_table(np.full((3, 20), -1e6))
    families = compare(tied, families={"small": ["m0"], "large": ["m1", "m2"]}).families
    for table in (families, compare_conditions(stack_tables("condition", tied, tied)).hypotheses):
        assert table[["frequency", "exceedance", "protected_exceedance"]].to_numpy() == approx(
            [[0.5] * 3] * 2
        )


def integrate_over_prior(values, prior):
    """Frequencies drawn from the prior, their posterior weights, and the log evidence."""
    frequencies = np.random.default_rng(1).dirichlet(prior, 60_000)
    log_weights = np.log(frequencies @ np.exp(values)).sum(axis=1)
    return frequencies, special.softmax(log_weights), special.logsumexp(log_weights, b=1 / len(frequencies))


FAMILIES = {"small": ["m0", "m1"], "large": ["m2", "m3", "m4"]}


@pytest.mark.parametrize(("seed", "sd"), [(0, 0.01), (1, 1e-6), (2, 0.1), (3, 0.3)])
def test_nearly_tied_families_match_the_exact_posterior(seed, sd):
    values = np.random.default_rng(seed).normal(0, sd, (5, 20))
    frequencies, weights, log_evidence = integrate_over_prior(values, [1 / 2] * 2 + [1 / 3] * 3)
    small = frequencies[:, :2].sum(axis=1)
    result = compare(build_table(values), families=FAMILIES)
    assert result.families["exceedance"][0] == pytest.approx(weights @ (small > 0.5), abs=0.025)
    assert result.models["frequency"].to_numpy() == pytest.approx(weights @ frequencies, abs=0.015)
    assert result.free_energy == pytest.approx(log_evidence, abs=0.05)
    assert list(result.flags) == ["weak-evidence"]
    assert f"weak-evidence: {result.flags['weak-evidence']}" in repr(result)


def test_certain_evidence_is_not_flagged():
    assert not compare(build_certain_table([0] * 20, 5), families=FAMILIES).flags


@pytest.mark.parametrize("worst_model", [0, -5])
def test_nearly_tied_models_match_the_exact_posterior(worst_model):
    values = np.random.default_rng(0).normal([[0.003], [0], [worst_model]], 0.01, (3, 100))
    frequencies, weights, _ = integrate_over_prior(values, np.ones(3))
    expected = np.bincount(frequencies.argmax(axis=1), weights)
    assert expected.max() < 0.6
    assert compare(build_table(values)).models["exceedance"].to_numpy() == pytest.approx(expected, abs=0.04)


def test_nearly_tied_evidence_favours_no_hypothesis():
    first, second = np.random.default_rng(0).normal(0, 0.01, (2, 3, 20))
    conditions = compare_conditions(stack_tables("condition", build_table(first), build_table(second)))
    assert conditions.hypotheses["exceedance"].tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    groups = compare_groups(stack_tables("group", build_table(first, "a"), build_table(second, "b")))
    assert groups.probability_same == pytest.approx(0.5, abs=0.02)


def test_conditions_count_subjects_with_a_constant_model_or_family():
    first, second = build_certain_table([0, 0, 0, 1, 2], 6), build_certain_table([0, 0, 3, 0, 5], 6)
    table = stack_tables("drug", first, second.iloc[::-1], first)
    assert compare_conditions(table, "drug").hypotheses["count"].tolist() == approx([3, 4])
    families = {"a": ["m0", "m1"], "b": ["m2", "m3", "m4", "m5"]}
    assert compare_conditions(table, "drug", families=families).hypotheses["count"].tolist() == approx([5, 2])


def test_groups_of_certain_subjects_give_the_conjugate_bayes_factor():
    table = stack_tables(
        "group",
        build_certain_table([0, 0, 0], 2, "a"),
        build_certain_table([1, 1], 2, "b"),
        build_certain_table([0, 1], 2, "c"),
    )
    odds = special.beta(5, 4) / (special.beta(4, 1) * special.beta(1, 3) * special.beta(2, 2))
    result = compare_groups(table)
    assert result.hypotheses["probability"].tolist() == approx([odds / (1 + odds), 1 / (1 + odds)])
    assert result.hypotheses["log10_bayes_factor"][0] == approx(np.log10(odds))


THREE_MODEL_TABLE = build_certain_table([0, 1], 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": {"a": ["m0"], "b": ["m1"]}}, "'m2' is in no family"),
        ({"families": {"a": ["m0", "m1"], "b": ["m1", "m2"]}}, "'m1' is in two families"),
        ({"families": {"a": ["m0", "m1"], "b": ["m9"]}}, "unknown model 'm9'"),
        ({"families": {"a": ["m0", "m1", "m2"], "b": []}}, "'b' needs a list"),
        ({"families": {"a": ["m0", "m1", "m2"]}}, "at least two"),
        ({"prior_count": 0}, "`prior_count` must lie between"),
        ({"prior_count": np.nan}, "`prior_count` must lie between"),
        ({"prior_count": {"m0": 1}}, "exactly these models"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        compare(THREE_MODEL_TABLE, **options)


@pytest.mark.parametrize(
    ("function", "tables", "message"),
    [
        (compare_conditions, [THREE_MODEL_TABLE], "at least two levels"),
        (
            compare_conditions,
            [THREE_MODEL_TABLE, build_certain_table([0], 3)],
            "Subject 's1' has no rows in level '1'",
        ),
        (
            compare_conditions,
            [THREE_MODEL_TABLE, THREE_MODEL_TABLE[1:]],
            "In level '1': Subject 's0' has no row for model 'm0'",
        ),
        (compare_conditions, [THREE_MODEL_TABLE] * 8, r"3\^8 assignments"),
        (
            compare_groups,
            [THREE_MODEL_TABLE, build_certain_table([0], 2, "t")],
            "Model 'm2' has no rows in level '1'",
        ),
        (
            compare_groups,
            [THREE_MODEL_TABLE, THREE_MODEL_TABLE],
            "Subject 's0' appears at more than one level",
        ),
    ],
)
def test_invalid_designs_raise(function, tables, message):
    with pytest.raises(InputError, match=message):
        function(stack_tables("level", *tables), "level")
