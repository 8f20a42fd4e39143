"""The metadata of design columns, and the analyses that read it."""

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.analysis.conditions import get_regressors
from trialwise.analysis.design_flags import find_design_flags
from trialwise.dynamics.core.design_columns import DesignColumn, FactorCoding, SourceColumn
from trialwise.dynamics.core.design_state import DesignState
from trialwise.models.binding import bind_model

TRIAL_COUNT = 90
LEVELS = ("a", "b", "c")


def make_trials(**columns):
    rng = np.random.default_rng(0)
    table = {"kind": rng.choice(LEVELS, TRIAL_COUNT), "side": rng.choice(["l", "r"], TRIAL_COUNT)}
    table |= {name: rng.standard_normal(TRIAL_COUNT) for name in ("key.x", "y")}
    return tw.read(pd.DataFrame(table | columns))


def bind_mean(term, trials=None):
    return bind_model(tw.Model(tw.Gaussian("y"), mean=term, sd=1.0), trials or make_trials())


def test_regression_columns_record_terms_sources_lags_and_levels():
    columns = bind_mean(tw.Regression("C(kind, Treatment('b')) * lag(KEY.X, 2, fill=0)")).design_columns
    kind = FactorCoding("kind", LEVELS, reference="b")
    lagged = SourceColumn("key.x", lag=2)
    main_effect = DesignColumn("regressor", "kind", (SourceColumn("kind"),), (kind,))
    interaction = DesignColumn("regressor", "kind:lag(key.x, 2)", (SourceColumn("kind"), lagged), (kind,))
    assert columns == {
        "mean.Intercept": DesignColumn("regressor", "Intercept"),
        "mean.kind[a vs b]": main_effect,
        "mean.kind[c vs b]": main_effect,
        "mean.lag(key.x, 2)": DesignColumn("regressor", "lag(key.x, 2)", (lagged,)),
        "mean.kind[a vs b]:lag(key.x, 2)": interaction,
        "mean.kind[c vs b]:lag(key.x, 2)": interaction,
    }
    assert [column.max_lag for column in columns.values()] == [0, 0, 0, 2, 2, 2]


@pytest.mark.parametrize(
    ("formula", "references"),
    [
        ("0 + kind", [(None,)] * 3),
        ("C(kind, Sum)", [(), (None,), (None,)]),
        ("kind:side", [(), ("l",), *[("a", None)] * 4]),
        ("poly(key.x, 2) * side", [(), (), (), ("l",), ("l",), ("l",)]),
    ],
)
def test_reference_levels_follow_the_coding_of_each_column(formula, references):
    columns = bind_mean(tw.Regression(formula)).design_columns.values()
    assert [tuple(factor.reference for factor in column.factors) for column in columns] == references


def test_pooled_subject_has_the_levels_of_the_study():
    subjects = [make_trials(), make_trials(kind=["b", "c"] * (TRIAL_COUNT // 2))]
    model = tw.Model(tw.Gaussian("y"), mean=tw.Regression("kind"), sd=1.0)
    bound = bind_model(model.with_design_state(DesignState(subjects=subjects)), subjects[1])
    assert bound.design_columns["mean.kind[c vs a]"].factors == (FactorCoding("kind", LEVELS, "a"),)


@pytest.mark.parametrize(
    ("term", "name", "expected"),
    [
        (
            tw.By("kind"),
            "mean.kind",
            DesignColumn("level_codes", "kind", (SourceColumn("kind"),), (FactorCoding("kind", LEVELS),)),
        ),
        (
            tw.By("kind") + tw.RandomWalk(),
            "mean.kind",
            DesignColumn(
                "level_codes", "kind", (SourceColumn("kind"),), (FactorCoding("kind", LEVELS, "a"),)
            ),
        ),
        (
            tw.Practice(counter="trial + 1"),
            "mean.counter",
            DesignColumn("counter", "trial + 1", (SourceColumn("trial"),)),
        ),
        (
            tw.HiddenStates(column="abs(key.x)"),
            "state.abs(key.x)",
            DesignColumn("regressor", "abs(key.x)", (SourceColumn("key.x"),)),
        ),
    ],
)
def test_other_terms_record_their_columns(term, name, expected):
    bound = bind_mean(term)
    assert bound.design_columns == {name: expected}
    assert list(bound.design) == [name]


@pytest.mark.parametrize(("formula", "flags"), [("hard", []), ("lag(hard, fill=0)", ["ignored-condition"])])
def test_lagged_condition_does_not_count_as_modelled(formula, flags):
    rng = np.random.default_rng(0)
    hard = rng.integers(0, 2, 200)
    table = pd.DataFrame({"rt": rng.lognormal(hard - 1, 0.2), "correct": 1, "hard": hard})
    model = tw.Model(tw.Diffusion(), drift=tw.Regression(formula))
    bound = bind_model(model, tw.read(table, condition="hard"))
    assert [flag.name for flag in find_design_flags(bound)] == flags


def test_column_names_that_resemble_lags_or_counters_are_regressors():
    values = np.random.default_rng(1).standard_normal((2, TRIAL_COUNT))
    trials = make_trials(**{"flag(a)": values[0], "counter": values[1]})
    bound = bind_mean(tw.Regression("0 + `flag(a)` + counter + lag(y, fill=0)"), trials)
    assert list(get_regressors(bound)) == ["mean.flag(a)", "mean.counter"]
