import re

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.dynamics.core.links import LinkScalePrior
from trialwise.dynamics.predictors.regression import Modulated
from trialwise.models.binding import bind_model
from trialwise.models.experimental_designs import build_simplest_design
from trialwise.models.notation import format_number, format_prior, format_prior_statement
from trialwise.models.presets import PRESETS
from trialwise.models.statement import build_model_statement
from trialwise.priors import GammaPrecision, Truncated


@pytest.fixture(scope="module")
def trials():
    rng = np.random.default_rng(0)
    columns = {"rt": rng.uniform(0.3, 1, 90), "correct": rng.integers(2, size=90), "x": rng.normal(3, 1, 90)}
    return tw.read(pd.DataFrame({**columns, "load": list("abc") * 30}), condition="load")


def list_lines(model, trials):
    statement = build_model_statement(bind_model(model, trials, 0.55))
    return dict([*statement.equations, *statement.priors])


@pytest.mark.parametrize(
    ("value", "expected"),
    [(1234.5, "1230"), (np.float64(-0.012345), "−0.0123"), (-0.0, "0"), (1e-6, "1e-06"), (-np.inf, "−∞")],
)
def test_number_format(value, expected):
    assert format_number(value) == expected


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (tw.Normal(2, 1.5).within(0.2, 6).within(0, 4), "Normal(2, 1.5) truncated to [0.2, 4]"),
        (tw.Normal(0, 1).within(0, np.inf), "Normal(0, 1) truncated to [0, ∞)"),
        (tw.Beta(2.5, 1.5, 1, 2), "Beta(2.5, 1.5) rescaled to [1, 2]"),
        (GammaPrecision(2, 3), "1 / √Gamma(shape 2, rate 3)"),
        (LinkScalePrior(tw.LogNormal(0, 1), "log"), "log of LogNormal(0, 1)"),
        (
            Truncated(LinkScalePrior(tw.HalfNormal(1), "log"), high=0),
            "log of HalfNormal(1) truncated to [0, 1]",
        ),
    ],
)
def test_prior_format(prior, expected):
    assert format_prior(prior) == expected


def test_link_scale_prior_is_stated_on_the_natural_scale():
    assert format_prior_statement("b", LinkScalePrior(tw.Beta(6, 6), "logit")) == "logistic(b) ~ Beta(6, 6)"


@pytest.mark.parametrize("name", PRESETS)
def test_preset_statement_names_every_static_parameter_without_python_syntax(name):
    model = tw.preset(name)
    bound = bind_model(model, build_simplest_design([model], 60, np.random.default_rng(0)))
    statement = build_model_statement(bound)
    text = "\n".join(" ".join(line) for line in [*statement.equations, *statement.priors])
    assert all(static in text for static in bound.static_parameters)
    assert not re.search(r"\w=|Truncated|LinkScale|np\.|None", text)
    assert statement.conventions


def test_diffusion_conventions(trials):
    text = " ".join(build_model_statement(bind_model(tw.preset("stationary"), trials)).conventions)
    assert "noise is 1" in text
    assert "full separation" in text


def test_formulas_of_sums_links_and_states(trials):
    model = tw.Model(
        tw.Diffusion(),
        drift=tw.RandomWalk(0.1) + tw.By("load"),
        threshold=tw.Regression("C(load) + x"),
        nondecision=tw.HiddenStates(2),
    )
    lines = list_lines(model, trials)
    assert "drift(t) = drift[path](t) + drift[load(t)]" in lines
    assert "drift[path](t) ~ Normal(drift[path](t − 1), drift.sigma)" in lines
    assert lines["drift.sigma = 0.1"] == "fixed"
    assert "log(threshold(t)) ~ C(load) + x" in lines
    assert "centre of the design" in lines["exp(threshold.Intercept) ~ Normal(2, 1.5) truncated to [0.2, 6]"]
    assert "nondecision(t) = nondecision[state(t)]" in lines


def test_stated_marginal_priors_of_contrasts_match_prior_draws(trials):
    bound = bind_model(tw.Model(tw.Diffusion(), drift=tw.Regression("C(load)")), trials)
    draws = bound.compute_statics(np.random.default_rng(0).standard_normal((20_000, len(bound.priors))))
    lines = [line.text for line in build_model_statement(bound).priors if "marginal" in line.note]
    assert len(lines) == 2
    for line in lines:
        name, sd = re.fullmatch(r"(.+) ~ Normal\(0, (.+)\)", line).groups()
        assert draws[name].std() == pytest.approx(float(sd), rel=0.03)


@pytest.mark.parametrize(
    ("drift", "expected"),
    [
        (tw.Regression("s(x)"), "drift(t) ~ s(x)"),
        (tw.By("load", tw.RandomWalk()), "drift[b](t) ~ Normal(drift[b](t − 1), drift.sigma)"),
        (Modulated(tw.RandomWalk(), tw.Regression("x")), "drift(t) ~ drift[baseline](t) + x"),
        (Modulated(tw.Normal(2, 1), tw.Regression("x")), "drift(t) ~ drift.baseline + x"),
        (
            2 + tw.HalfNormal(1) * tw.Shared("g", tw.MeanReverting()),
            "drift(t) = drift.offset + drift.loading × g(t)",
        ),
        (
            tw.Regression("x", coefficients={"x": tw.RandomWalk()}),
            "drift.x(t) ~ Normal(drift.x(t − 1), drift.x.sigma)",
        ),
    ],
)
def test_formulas_of_composed_terms(trials, drift, expected):
    assert expected in list_lines(tw.Model(tw.Diffusion(), drift=drift), trials)
