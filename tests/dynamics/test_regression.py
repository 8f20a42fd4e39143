import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import trialwise as tw
from trialwise.dynamics.core.design_state import DesignState
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model
from trialwise.models.serialization import deserialize_model, serialize_model

TRIAL_COUNT = 24


def make_trials(read_options=None, **columns):
    rng = np.random.default_rng(0)
    table = {"rt": rng.uniform(0.4, 0.9, TRIAL_COUNT), "correct": (rng.random(TRIAL_COUNT) < 0.8) * 1}
    table |= {
        "x": rng.standard_normal(TRIAL_COUNT),
        "kind": list("abc") * 8,
        "y": rng.standard_normal(TRIAL_COUNT),
    }
    return tw.read(pd.DataFrame(table | columns), **(read_options or {}))


def bind_diffusion(data=None, **parameters):
    return bind_model(tw.Model(tw.Diffusion(), **parameters), data or make_trials(), 0.55)


def evaluate_series(model, name, statics, **latent_paths):
    """Evaluate a series on every trial. Parameters not in `statics` are at their priors' medians."""
    statics = model.compute_statics(np.zeros((1, len(model.priors)))) | {
        k: np.array([v]) for k, v in statics.items()
    }
    series = model.reported_expressions[name].evaluate(
        Latents(statics, {k: np.atleast_2d(v) for k, v in latent_paths.items()})
    )
    return np.broadcast_to(series, (1, TRIAL_COUNT))[0]


def test_evidence_and_coefficients_match_the_conjugate_posterior():
    data, priors = make_trials(), {"Intercept": tw.Normal(0, 1), "x": tw.Normal(0, 0.5)}
    model = tw.Model(tw.Gaussian("y"), mean=tw.Regression("x + kind", priors=priors), sd=0.9)
    posterior = run_inference(bind_model(model, data), InferenceOptions(), np.random.default_rng(0))
    x, kind, y = (data.table[name].to_numpy() for name in ("x", "kind", "y"))
    matrix = np.column_stack([np.ones(TRIAL_COUNT), x, kind == "b", kind == "c"])
    prior = np.diag(np.square([1, 0.5, 3, 3]))  # a contrast has the SD of the parameter's prior
    prior[2, 3] = prior[3, 2] = 4.5  # and so has the difference between two of them
    covariance = matrix @ prior @ matrix.T + 0.81 * np.eye(TRIAL_COUNT)
    exact = stats.multivariate_normal(cov=covariance).logpdf(y)
    assert posterior.error < 0.05
    assert posterior.log_evidence == pytest.approx(exact, abs=4 * posterior.error + 0.01)
    names = ["mean.Intercept", "mean.x", "mean.kind[b vs a]", "mean.kind[c vs a]"]
    for name, expected in zip(names, prior @ matrix.T @ np.linalg.solve(covariance, y), strict=True):
        mean, sd, _ = posterior.sample.summarize_parameter(name, [0.5])
        assert mean == pytest.approx(expected, abs=0.15 * sd)


@settings(max_examples=8)
@given(st.floats(1e-6, 1e6), st.floats(-2, 2))
def test_default_priors_do_not_depend_on_a_covariates_unit(unit, score):
    x = make_trials().table["x"]
    paths = []
    for data in (make_trials(), make_trials(x=x * unit)):
        model = bind_diffusion(data, drift=tw.Regression("x"))
        paths.append(
            model.evaluate_parameters(Latents(model.compute_statics(np.full((1, 4), score))))["drift"]
        )
    np.testing.assert_allclose(*paths, atol=1e-9)


def test_links_and_bounds():
    x = make_trials().table["x"].to_numpy()
    statics = {"threshold.Intercept": 0.3, "threshold.x": 0.2}
    logged, plain = (bind_diffusion(threshold=tw.Regression("x", link=link)) for link in (None, "identity"))
    np.testing.assert_allclose(evaluate_series(logged, "threshold", statics), np.exp(0.3 + 0.2 * x))
    np.testing.assert_allclose(evaluate_series(plain, "threshold", statics), np.maximum(0.3 + 0.2 * x, 0.2))


def test_the_intercept_is_at_zero_and_its_prior_at_the_nearest_value():
    model = bind_diffusion(make_trials(year=2000 + np.arange(TRIAL_COUNT)), drift=tw.Regression("year"))
    actual = evaluate_series(model, "drift", {"drift.Intercept": -199.0, "drift.year": 0.1})
    np.testing.assert_allclose(actual, 1 + 0.1 * np.arange(TRIAL_COUNT))
    scores = np.random.default_rng(0).standard_normal((5, 4))
    first = model.evaluate_parameters(Latents(model.compute_statics(scores)))["drift"][:, 0]
    np.testing.assert_allclose(first, bind_diffusion().priors["drift"].from_score(scores[:, 0]))


@pytest.mark.parametrize("formula", ["kind", "0 + C(kind)"])
def test_path_replaces_intercept(formula):
    model, path = (
        bind_diffusion(drift=tw.Regression(formula) + tw.RandomWalk()),
        np.linspace(0, 1, TRIAL_COUNT),
    )
    statics = {"drift.kind[b vs a]": 1.0, "drift.kind[c vs a]": 2.0}
    assert {name for name in model.priors if name.startswith("drift")} == {*statics, "drift.sigma"}
    parts = [
        evaluate_series(model, name, statics, drift=path)
        for name in ("drift", "drift[path]", "drift[regression]")
    ]
    np.testing.assert_allclose(parts, [path + [-1, 0, 1] * 8, path, [-1, 0, 1] * 8], atol=1e-12)


def test_means_of_levels_have_the_parameters_prior():
    model = bind_diffusion(drift=tw.Regression("0 + kind"))
    assert {model.priors[f"drift.kind[{level}]"] for level in "abc"} == {bind_diffusion().priors["drift"]}


def test_a_level_that_was_never_seen_changes_the_names():
    kind = pd.Categorical(list("bc") * 12, categories=list("abc"))
    assert (
        "drift.kind[c vs b]" in bind_diffusion(make_trials(kind=kind), drift=tw.Regression("C(kind)")).priors
    )


def test_counters_dotted_names_and_lags():
    columns = {
        "day": [1] * 10 + [2] * 14,
        "key.size": np.arange(TRIAL_COUNT) % 5,
        "scale": np.arange(TRIAL_COUNT) ** 2,
    }
    data = make_trials({"session": "day"}, **columns)
    formula = "0 + trial + session_trial + log(key.size + 1) + scale + lag(x, fill=9)"
    design = bind_diffusion(data, drift=tw.Regression(formula)).design
    x = data.table["x"].to_numpy()
    np.testing.assert_array_equal(design["drift.trial"], np.arange(1, TRIAL_COUNT + 1))
    np.testing.assert_array_equal(design["drift.session_trial"], [*range(1, 11), *range(1, 15)])
    np.testing.assert_allclose(design["drift.log(key.size + 1)"], np.log1p(columns["key.size"]))
    np.testing.assert_array_equal(design["drift.lag(x)"], [9, *x[:9], 9, *x[10:-1]])


@pytest.mark.parametrize("formula", ["x", "scale(x)", "I(x > 0)"])
def test_a_missing_covariate_never_becomes_zero(formula):
    x = make_trials().table["x"].mask(np.arange(TRIAL_COUNT) == 4)
    with pytest.raises(tw.InputError, match=r"trial 5: 'x' is missing.*`ignore='not present\(x\)'`"):
        bind_diffusion(make_trials(x=x), drift=tw.Regression(formula))
    model = bind_diffusion(make_trials({"ignore": "not present(x)"}, x=x), drift=tw.Regression(formula))
    np.testing.assert_array_equal(np.isnan(evaluate_series(model, "drift", {})), x.isna())
    assert np.isfinite(model.log_likelihood(model.compute_statics(np.zeros((1, 4))))).all()


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("knid", "no column 'knid'. Did you mean 'kind'"),
        ("x + I(2 * x)", r"rank-deficient: I\(2 \* x\) follows exactly from x"),
        ("one", "one never varies"),
        ("kind * late", r"kind\[c vs a\]:late, which is 0 on every trial"),
        ("log(x)", "no finite number"),
        ("x +", "Cannot use the formula"),
        ("y ~ x", "right of '~'"),
        ("C(kind, levels=['a', 'b'])", "outside of the nominated levels"),
        ("nothing(x)", "nothing"),
        ("0", "has 0 coefficients"),
        ("C(x) * kind", "has 72 coefficients"),
        ("correct", "is the response"),
        ("milliseconds", "is the response"),
        ("lag(correct)", "trial 1: .* fill="),
        ("lag(x + y)", r"write lag\(column\)"),
        ("lag(x, 0)", r"write lag\(column\)"),
        ("lag(x", r"write lag\(column\)"),
    ],
)
def test_invalid_formula_raises_with_cause(formula, message):
    late = (np.arange(TRIAL_COUNT) > 11) * (np.arange(TRIAL_COUNT) % 3 < 2)
    data = make_trials(one=1, late=late, milliseconds=1000 * make_trials()["rt"])
    with pytest.raises(tw.InputError, match=message):
        bind_diffusion(data, drift=tw.Regression(formula))


@pytest.mark.parametrize("formula", ["error", "C(outcome)"])
def test_correctness_under_another_name_is_rejected_as_covariate(formula):
    error = np.arange(60) % 7 == 0
    table = pd.DataFrame({"rt": np.linspace(0.4, 0.9, 60), "error": error, "hard": np.arange(60) % 2})
    data = tw.read(table.assign(outcome=np.where(error, "miss", "hit")), correct="not error")
    assert "drift.hard" in bind_diffusion(data, drift=tw.Regression("hard + lag(error, fill=0)")).design
    with pytest.raises(tw.InputError, match="is the response"):
        bind_diffusion(data, drift=tw.Regression(formula))


@pytest.mark.parametrize("options", [{"choice": "key", "upper": "l"}, {"choice": "key == 'l'"}])
def test_the_choice_under_the_files_name_is_rejected_as_covariate(options):
    key = np.where(np.arange(60) % 3, "l", "a")
    data = tw.read(pd.DataFrame({"rt": np.linspace(0.4, 0.9, 60), "key": key, "shown": key}), **options)
    # This subject made no error, so the stimulus equals the choice.
    assert len(bind_diffusion(data, drift=tw.Regression("shown + lag(key, fill='a')")).design) == 3
    for term in (
        tw.Regression("C(key)"),
        tw.By("key", tw.Normal(0, 1)),
        tw.By("key == 'a'", tw.Normal(0, 1)),
    ):
        with pytest.raises(tw.InputError, match="is the response"):
            bind_diffusion(data, drift=term)


@pytest.mark.parametrize("name", ["nondecision", "threshold"])
def test_an_intercept_is_finite_in_the_tails_of_its_prior(name):
    prior = bind_diffusion(**{name: tw.Regression("x")}).priors[f"{name}.Intercept"]
    values = prior.from_score(np.linspace(-40, 40, 161))
    assert np.isfinite(values).all() and np.isfinite(prior.log_density(values[:80])).all()


def test_invalid_regressions_raise():
    with pytest.raises(tw.InputError, match=r"no coefficient 'z'.*Intercept, x"):
        bind_diffusion(drift=tw.Regression("x", priors={"z": 1.0}))
    with pytest.raises(tw.InputError, match="Join them"):
        bind_diffusion(drift=tw.Regression("x") + tw.Regression("y"))
    for formulas in (["drift"], ["drift ~ x", "drift ~ y"]):
        with pytest.raises(tw.InputError, match="formula"):
            tw.with_formulas(tw.preset("stationary"), formulas)


@pytest.mark.parametrize("as_published", [False, True])
@pytest.mark.parametrize("name", ["stationary", "levy", "variability", "binned", "trend", "two-state"])
def test_a_formula_without_effects_leaves_the_likelihood_unchanged(name, as_published):
    plain = tw.preset(name, as_published=as_published)
    extended = tw.with_formulas(plain, ["threshold ~ x", "drift ~ kind"])
    assert deserialize_model(serialize_model(extended)) == extended
    plain, extended = (bind_model(model, make_trials(), 0.55) for model in (plain, extended))
    effects = {"threshold.x", "drift.kind[b vs a]", "drift.kind[c vs a]"}
    kept = [name for name in extended.priors if name not in effects]
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((6, len(extended.priors))) * [name in kept for name in extended.priors]
    statics = plain.compute_statics(scores[:, [name in kept for name in extended.priors]])
    latent_paths = {name: path.sample(statics, rng, 6) for name, path in plain.latent_paths.items()}
    np.testing.assert_allclose(
        extended.log_likelihood(extended.compute_statics(scores), latent_paths),
        plain.log_likelihood(statics, latent_paths),
        rtol=1e-3,
    )


def test_loading_evaluates_no_formula(tmp_path):
    touched = tmp_path / "touched"
    model = deserialize_model(
        serialize_model(tw.Model(tw.Diffusion(), drift=tw.Regression(f"x + open('{touched}', 'w')")))
    )
    assert str(touched) in repr(model)
    assert not touched.exists()


@pytest.mark.parametrize("shape", ["exponential", "power"])
def test_practice_curves(shape):
    n = np.array([*range(1, 11), *range(1, 15)])
    data = make_trials({"session": "day"}, day=[1] * 10 + [2] * 14)
    decay = np.exp(-0.3 * (n - 1)) if shape == "exponential" else n**-0.3
    curve = tw.Practice(shape, rate=0.3, counter="session_trial")
    actual = evaluate_series(
        bind_diffusion(data, drift=curve), "drift", {"drift.initial": 1.0, "drift.asymptote": 3.0}
    )
    np.testing.assert_allclose(actual, 3 - 2 * decay)
    with_path = evaluate_series(
        bind_diffusion(data, drift=curve + tw.RandomWalk()), "drift", {"drift.initial": -2.0}, drift=3.0
    )
    np.testing.assert_allclose(with_path, actual)
    assert "drift.Intercept" not in bind_diffusion(data, drift=tw.Regression("x") + curve).priors


@pytest.mark.parametrize(
    ("keys", "term", "expected"),
    [
        ([1, 2], "lag(choice, fill=1.5)", {"lag(choice)": [1.5, 1, 2]}),
        ([0, 1], "lag(choice, fill=0)", {"lag(choice)": [0, 0, 1]}),
        ([1, 2], "lag(choice, fill='2')", {"lag(choice)[2 vs 1]": [1, 0, 1]}),
        ([1, 2], "lag(key, fill='2')", {"lag(key)[2 vs 1]": [1, 0, 1]}),
        (["a", "b"], "lag(choice, fill='a')", {"lag(choice)[b vs a]": [0, 0, 1]}),
        ([1, 2], "lag(level, fill=1)", {"lag(level)[2 vs 1]": [0, 0, 1]}),
    ],
)
def test_fill_value_adds_no_level(keys, term, expected):
    frame = pd.DataFrame({"key": keys * 12, "level": pd.Categorical([1, 2] * 12)})
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression(term))
    design = bind_model(model, tw.read(frame, choice="key")).design
    columns = {name.removeprefix("log_odds."): values[:3].tolist() for name, values in design.items()}
    assert columns == {"Intercept": [1, 1, 1]} | expected


def test_number_cannot_fill_text_except_in_stored_fits():
    model = tw.Model(tw.Diffusion(), drift=tw.Regression("lag(kind, fill=0)"))
    with pytest.raises(tw.InputError, match=r"Give a level: lag\(kind, fill='a'\)"):
        bind_model(model, make_trials())
    stored = bind_model(model.with_design_state(DesignState(version=2)), make_trials())
    assert "drift.lag(kind)[a vs 0]" in stored.priors
