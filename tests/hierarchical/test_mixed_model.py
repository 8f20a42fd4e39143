"""Mixed-model formulas give the designs, priors and hypotheses that formulaic and closed forms imply."""

import formulaic
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import trialwise as tw
from trialwise.dynamics.core.expressions import Latents
from trialwise.dynamics.predictors.mixed_formula import format_terms, parse_mixed_formula
from trialwise.hierarchical.mixed_model import PopulationOptions
from trialwise.hierarchical.population_design import PopulationDesign
from trialwise.hierarchical.population_table import compute_population_draws
from trialwise.hierarchical.specification import HierarchicalPosterior
from trialwise.hierarchical.structure import ModelStructure, PooledModel
from trialwise.models.binding import bind_model

SUBJECT_COUNT = 9
TRIAL_COUNT = 12
TIME_SCALE = 0.55


def build_frame():
    rng = np.random.default_rng(0)
    subject = np.arange(SUBJECT_COUNT).repeat(TRIAL_COUNT)
    trial = np.tile(np.arange(TRIAL_COUNT), SUBJECT_COUNT)
    return pd.DataFrame(
        {
            "id": subject,
            "y": rng.normal(size=len(subject)),
            "rt": rng.uniform(0.4, 0.9, len(subject)),
            "correct": rng.random(len(subject)) < 0.7,
            "reward": rng.integers(2, size=len(subject)),
            "E": np.array(list("abc"))[trial % 3],
            "visit": 1 + trial // 6,
            "hard": trial % 2,
            "x": rng.uniform(2, 5, len(subject)),
            "group": np.where(subject < 4, "old", "young"),
            "site": np.array(list("pqr"))[subject % 3],
            "age": rng.uniform(20, 70, SUBJECT_COUNT)[subject],
        }
    )


def build_design(model, frame=None, reading=None, **options):
    if isinstance(model, str):
        model = tw.Model(tw.Gaussian("y"), mean=tw.Regression(model), sd=1.0)
    trials = tw.read(build_frame() if frame is None else frame, subject="id", **reading or {})
    pooled = PooledModel.from_model(model, trials, TIME_SCALE)
    structure = ModelStructure.from_subjects(pooled, (part for _, part in trials.by_subject()), TIME_SCALE)
    return PopulationDesign.from_structure(structure, trials, trials.subjects, PopulationOptions(**options))


def compute_trial_jacobians(design, frame):
    """Return each subject's (trial, coordinate) derivative of the Gaussian's mean, from the bound model."""
    space = design.specification.space
    step = 1e-3
    points = np.vstack([np.zeros(len(space.names)), step * np.eye(len(space.names))])
    jacobians = []
    for _, trials in tw.read(frame, subject="id").by_subject():
        bound = bind_model(design.mixed_model.structure.pooled_model.subject_model, trials, TIME_SCALE)
        means = bound.parameters["mean"].evaluate(Latents(space.to_parameters(points)))
        jacobians.append(np.broadcast_to(means[1:] - means[0], (len(points) - 1, len(trials))).T / step)
    return jacobians


def compute_trial_design(design, frame):
    pairs = zip(compute_trial_jacobians(design, frame), design.specification.design, strict=True)
    return np.vstack([jacobian @ matrix for jacobian, matrix in pairs])


def assert_same_span(actual, expected):
    ranks = [
        np.linalg.matrix_rank(matrix / np.linalg.norm(matrix, axis=0), 1e-6)
        for matrix in (actual, expected, np.hstack([actual, expected]))
    ]
    assert ranks == [actual.shape[1]] * 3


def list_names(design, *kinds):
    return [quantity.name for quantity in design.quantities if quantity.kind in kinds]


def sample_prior(design, count, covariance=None):
    """Return a posterior whose effects follow their prior."""
    model = design.specification
    effects = np.random.default_rng(0).normal(
        model.prior_means, model.prior_sds, (count, len(model.prior_sds))
    )
    size = len(model.space.names)
    covariances = np.tile(0.01 * np.eye(size) if covariance is None else covariance, (count, 1, 1))
    return HierarchicalPosterior(
        effects,
        np.ones((count, 9)),
        np.ones((count, 9)),
        covariances,
        np.empty((count, 0, size)),
        1,
        count,
        None,
        {},
    )


FIXED_FORMULAS = [
    "group",
    "0 + group",
    "E * group",
    "E + group",
    "E + E:group",
    "group * age",
    "x * group * age",
    "x + x:group",
    "x:age",
    "site / x",
    "hard * site + x * np.log(age)",
    "0 + C(visit) + C(visit):hard + group",
    "E + poly(age, 2) + C(site, Treatment('q'))",
    "E * I(age > 45) + {x**2}",
]


@pytest.mark.parametrize("formula", FIXED_FORMULAS)
def test_effects_span_the_design_of_the_whole_formula(formula):
    frame = build_frame()
    expected = formulaic.model_matrix(formula, frame).to_numpy(dtype=float)
    design = build_design(formula)
    assert_same_span(compute_trial_design(design, frame), expected)
    assert len({quantity.name for quantity in design.quantities}) == len(design.quantities)


@pytest.mark.parametrize("formula", ["E * group", "x + x:group", "hard + age"])
def test_formula_beside_a_baseline_spans_the_same_design(formula):
    frame = build_frame()
    model = tw.with_formulas(tw.Model(tw.Gaussian("y"), mean=tw.Normal(0, 2), sd=1.0), f"mean ~ {formula}")
    expected = formulaic.model_matrix(formula, frame).to_numpy(dtype=float)
    assert_same_span(compute_trial_design(build_design(model), frame), expected)


@pytest.mark.parametrize(
    ("fixed", "clauses", "random", "correlation_count"),
    [
        ("E + x", "(1 | subject)", "1", 0),
        ("E + x", "(1 + x | id)", "1 + x", 1),
        ("E + x", "(0 + x | id)", "0 + x", 0),
        ("E + x", "(1 + x + E || id)", "1 + x + E", 0),
        ("hard + x", "(1 | id) + (0 + hard + x | id)", "1 + hard + x", 1),
        ("E * hard", "(E | id)", "1 + E", 3),
        ("0 + C(visit)", "(1 | id)", "1", 0),
        ("group", "(1 + x | id)", "1 + x", 1),
    ],
)
def test_clauses_list_what_varies(fixed, clauses, random, correlation_count):
    frame = build_frame()
    design = build_design(f"{fixed} + {clauses}")
    rows = frame.query("id == 0")
    deviations = compute_trial_jacobians(design, frame)[0] @ design.specification.loadings
    assert_same_span(deviations, formulaic.model_matrix(random, rows).to_numpy(dtype=float))
    assert_same_span(
        compute_trial_design(design, frame), formulaic.model_matrix(fixed, frame).to_numpy(float)
    )
    assert len(list_names(design, "correlation")) == correlation_count


def test_empty_clause_makes_a_parameter_common():
    model = tw.with_formulas(tw.preset("stationary"), "nondecision ~ 1 + (0 | subject)")
    assert list_names(build_design(model), "spread") == ["sd(drift)", "sd(threshold)"]


def test_between_term_acts_on_its_parameter_alone_and_between_on_all():
    model = tw.with_formulas(tw.preset("stationary"), "drift ~ hard * group")
    assert list_names(build_design(model), "contrast", "term") == [
        "drift.Intercept ~ group[young vs old]",
        "drift.hard ~ group[young vs old]",
        "term(drift ~ hard)",
        "term(drift ~ group)",
        "term(drift ~ hard:group)",
    ]
    design = build_design(model, between=("group", "age"), correlations=False)
    assert len(list_names(design, "contrast")) == len(list_names(design, "slope")) == 4
    assert design.specification.design.shape == (SUBJECT_COUNT, 4, 12)
    assert not list_names(design, "correlation")


def test_priors_and_term_hypotheses_do_not_depend_on_labels_or_units():
    frame = build_frame()
    relabelled = frame.assign(
        E=frame["E"].map({"a": "z", "b": "a", "c": "m"}),
        site=frame["site"].map({"p": "z", "q": "a", "r": "m"}),
        age=12 * frame["age"] - 200,
    )
    covariances = []
    for table in (frame, relabelled):
        design = build_design("E * site + E * age", table)
        matrix = compute_trial_design(design, table)
        constraints = [
            design.specification.hypotheses[design.hypothesis_names[name]]
            for name in list_names(design, "term")
        ]
        assert len(constraints) == 5
        covariances.append([matrix @ matrix.T, *(matrix @ rows.T @ rows @ matrix.T for rows in constraints)])
    np.testing.assert_allclose(*covariances, atol=1e-5)


def test_hypothesis_of_each_effect_is_that_its_row_is_zero():
    design = build_design(
        tw.Model(tw.Gaussian("y"), mean=tw.Regression("E * group + x * age", priors={"x": tw.Normal(1, 0.2)}))
    )
    assert len(design.hypothesis_names) == 14
    for name, key in design.hypothesis_names.items():
        posterior = sample_prior(design, 5)
        posterior.effects[:] *= 0.1
        rows = design.specification.hypotheses[key]
        residuals = posterior.effects @ rows.T - design.specification.null_values.get(key, 0)
        assert compute_population_draws(design, posterior, [name])[name].abs().min() > 1e-6
        posterior.effects[:] -= residuals @ rows
        np.testing.assert_allclose(compute_population_draws(design, posterior, [name])[name], 0, atol=1e-8)


def test_user_priors_are_in_the_units_of_the_rows():
    priors = {
        "mean.Intercept": tw.Normal(1, 0.3),
        "mean.E[c vs a]": tw.Normal(0.2, 0.1),
        "mean.x ~ age": tw.Normal(0, 0.002),
        "term(mean ~ site)": tw.Normal(0, 0.05),
        "sd(mean.x)": tw.HalfNormal(0.04),
    }
    design = build_design("E + x * age + site", priors=priors)
    draws = compute_population_draws(design, sample_prior(design, 4000))
    for name, prior in [*list(priors.items())[:3], ("mean.Intercept ~ site[r vs p]", tw.Normal(0, 0.05))]:
        assert draws[name].mean() == pytest.approx(prior.mean, abs=0.08 * prior.sd)
        assert draws[name].std() == pytest.approx(prior.sd, rel=0.06)
    medians = [
        block.sd_prior.quantile(0.5) * block.loadings for block in design.specification.deviation_blocks
    ]
    covariance = np.hstack(medians) @ np.hstack(medians).T
    spread = compute_population_draws(design, sample_prior(design, 2, covariance))["sd(mean.x)"]
    np.testing.assert_allclose(spread, tw.HalfNormal(0.04).quantile(0.5))


@pytest.mark.parametrize("as_published", [False, True])
def test_means_correlations_and_cells_agree_with_simulated_subjects(as_published):
    model = tw.with_formulas(tw.preset("stationary", as_published=as_published), "threshold ~ E * group")
    design = build_design(model)
    space = design.specification.space
    rng = np.random.default_rng(1)
    root = rng.normal(0, 0.12, (len(space.names),) * 2)
    posterior = sample_prior(design, 1, root @ root.T)
    posterior.effects[:] *= 0.3
    actual = compute_population_draws(design, posterior).iloc[0]
    deviations = rng.standard_normal((40_000, len(root))) @ root.T
    statics = space.to_parameters(design.compute_mean_coordinates(posterior.effects, {}) + deviations)
    table = pd.DataFrame(statics)
    np.testing.assert_allclose(actual[space.names], table.mean(), atol=0.01)
    np.testing.assert_allclose(actual[[f"sd({name})" for name in space.names]], table.std(), rtol=0.02)
    for name in list_names(design, "correlation"):
        first, second = name[4:-1].split(", ")
        assert actual[name] == pytest.approx(table[first].corr(table[second]), abs=0.02)
    trials = tw.read(build_frame().query("id == 0").head(3), subject="id")
    bound = bind_model(design.mixed_model.structure.pooled_model.subject_model, trials, TIME_SCALE)
    old_statics = space.to_parameters(design.specification.design[0] @ posterior.effects[0] + deviations)
    expected = bound.parameters["threshold"].evaluate(Latents(old_statics)).mean(axis=0)
    np.testing.assert_allclose(
        actual[[f"threshold[E={level}, group=old]" for level in "abc"]], expected, rtol=0.01
    )


@pytest.mark.parametrize(
    ("model", "formula", "expected"),
    [
        ("random-walk", "threshold ~ group", ["threshold.start"]),
        ("random-walk", "drift ~ hard * group", ["drift.start", "drift.hard"]),
        ("random-walk", "drift ~ x + x:group", ["drift.x"]),
        ("random-walk", "drift ~ x + x:group + (1 | subject)", ["drift.x"]),
        ("random-walk", "drift.sigma ~ group", ["drift.sigma"]),
        ("psytrack", "log_odds ~ x * group", ["log_odds.Intercept.start", "log_odds.x.start"]),
        ("trend", "drift ~ group", ["drift.initial", "drift.asymptote"]),
        ("two-state", "drift ~ group", ["drift[state 0]"]),
        (tw.Model(tw.Diffusion(), drift=tw.MeanReverting()), "drift ~ group", ["drift.mean"]),
        (tw.Model(tw.Diffusion(), drift=tw.By("hard")), "drift ~ group", ["drift[0]", "drift[1]"]),
        (tw.Model(tw.Diffusion(), lapse=tw.Beta(1, 20)), "lapse ~ group", ["lapse"]),
        ("rl-diffusion", "learner.rate ~ group", ["learner.rate.Intercept"]),
        (
            tw.Model(
                tw.Diffusion(signed=False), drift=tw.ScaledValue(tw.DeltaRule(rate=tw.Regression("group")))
            ),
            (),
            ["learner.rate.Intercept"],
        ),
    ],
)
def test_between_term_finds_the_static_parameters_of_paths_and_learners(model, formula, expected):
    model = tw.with_formulas(tw.preset(model) if isinstance(model, str) else model, formula)
    design = build_design(model, reading={"reward": "reward"})
    assert list_names(design, "contrast") == [f"{name} ~ group[young vs old]" for name in expected]
    if formula and formula.endswith("~ group"):
        assert [name for name in list_names(design, "term") if "group" in name] == [f"term({formula})"]


def test_pooled_start_is_the_first_value_of_the_path():
    design = build_design(tw.with_formulas(tw.preset("random-walk"), "threshold ~ group"))
    trials = tw.read(build_frame().query("id == 0"), subject="id")
    bound = bind_model(design.mixed_model.structure.pooled_model.subject_model, trials, TIME_SCALE)
    plain = bind_model(tw.preset("random-walk"), trials, TIME_SCALE)
    assert bound.priors["threshold.start"] == plain.latent_paths["threshold"].space.start
    path = bound.latent_paths["threshold"].space.start * np.array([[1.0, 0.5]])
    latents = Latents({"threshold.start": np.array([1.2])}, {"threshold": path})
    np.testing.assert_allclose(bound.parameters["threshold"].evaluate(latents), [[1.2, 0.6]])


def test_smooth_has_a_roughness_for_each_between_term():
    design = build_design("s(x, k=4) * group")
    assert list_names(design, "roughness") == [
        "roughness(mean.s(x, k=4))",
        "roughness(mean.s(x, k=4) ~ group)",
    ]
    assert [len(block.indices) for block in design.specification.effect_blocks] == [3, 3]
    assert len(design.specification.hypotheses["term(mean ~ s(x, k=4):group)"]) == 4
    assert [block.is_correlated for block in design.specification.deviation_blocks] == [True, True, False]


def test_value_on_one_row_of_each_subject_is_enough():
    frame = build_frame()
    sparse = frame.assign(group=frame["group"].where(frame.index % TRIAL_COUNT == 3))
    designs = [build_design("E * group", table).specification.design for table in (frame, sparse)]
    np.testing.assert_allclose(*designs)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("x + (1 | E)", {}, "E is not the column of subjects.*items"),
        ("x + (1 | site)", {}, "site is not the column of subjects"),
        ("x + (1 | id:E)", {}, "id:E is not the column of subjects"),
        ("x + (1 + group | id)", {}, "group is constant within subjects"),
        ("x * (1 | id)", {}, "add each clause"),
        ("x + (1 + | id)", {}, "Cannot use the formula"),
        ("C(age)", {}, "at least 10 subjects"),
        ("age + months", {"months": lambda f: 12 * f["age"]}, "months is collinear with age"),
        ("group * age", {"group": lambda f: f["id"] == 0}, "group=True has 1 subject"),
        ("group * site", {"site": lambda f: f["id"] < 2}, "group=young, site=True has 0 subjects"),
        ("x * group", {"group": lambda f: f["group"].where(f["id"] != 2)}, "subject 2 has no value"),
        ("x * group", {"group": "old"}, "every subject has the value old"),
        ("np.log(age - 200)", {}, "no finite number for subject 0"),
        ("s(age)", {}, "changes within subjects"),
        (("regime", "drift ~ group"), {}, "cannot act on the level of drift.*'drift.jump ~ group'"),
        (("psytrack", "log_odds ~ E * group"), {}, "'log_odds.Intercept.sigma ~ group'"),
        (("random-walk", "drift ~ 1 + (0 | subject)"), {}, "cannot be common to all"),
        (("random-walk", "drift.sigma ~ x"), {}, "may only have between-subject columns"),
        (("stationary", "drfit ~ group"), {}, "drfit names no parameter"),
    ],
)
def test_invalid_formula_is_refused_with_its_cause(model, changes, message):
    if isinstance(model, tuple):
        model = tw.with_formulas(tw.preset(model[0]), model[1])
    with pytest.raises(tw.InputError, match=message):
        build_design(model, build_frame().assign(**changes))


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"mean.E[b vs a]": tw.HalfNormal(1)}, "needs a Normal prior"),
        ({"term(mean ~ E)": tw.Normal(1, 1)}, "with the mean 0"),
        ({"mean[E=a]": tw.Normal()}, "takes no prior"),
        ({"term(mean ~ E)": tw.Normal(), "mean.E[b vs a]": tw.Normal()}, "an effect twice"),
        ({"sd(mean.E[b vs a])": tw.HalfNormal(1), "sd(mean.E[c vs a])": tw.HalfNormal(2)}, "share one prior"),
    ],
)
def test_invalid_prior_is_refused(priors, message):
    with pytest.raises(tw.InputError, match=message):
        build_design("E", priors=priors)


FACTORS = ["x", "`a b`", "a.b", "C(g, Treatment('p|q'))", "I(x | a.b)", "{x ** 2}", "lag(x, fill=0)"]
TERMS = st.lists(st.frozensets(st.sampled_from(FACTORS), max_size=3), min_size=1, max_size=4, unique=True)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(TERMS, TERMS, st.booleans())
def test_formatted_terms_are_parsed_back(fixed, random, is_correlated):
    fixed_text, random_text = (format_terms(map(sorted, terms)) for terms in (fixed, random))
    parsed = parse_mixed_formula(f"{fixed_text} + ({random_text} {'|' if is_correlated else '||'} `my id`)")
    (clause,) = parsed.clauses
    assert (set(map(frozenset, parsed.terms)), set(map(frozenset, clause.terms))) == (set(fixed), set(random))
    assert (clause.grouping, clause.is_correlated) == ("`my id`", is_correlated)
