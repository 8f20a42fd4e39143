"""Formulas of learners' settings, which give command-line users regressions on them."""

import pytest

import trialwise as tw
from trialwise.models.binding import bind_model

REGRESSION = tw.Regression("trial")


def test_a_formula_reaches_the_learner_of_an_observation_model():
    actual = tw.with_formulas(tw.preset("rl-softmax"), "learner.rate ~ trial")
    assert actual == tw.Model(tw.Softmax(learner=tw.DeltaRule(rate=REGRESSION)))


def test_a_formula_reaches_every_use_of_the_named_learner():
    def build_model(kernel, gain):
        learner = tw.DeltaRule() + kernel
        rates = {f"rate_{key}": tw.ScaledValue(learner, f"value[{key}]", gain) for key in "12"}
        return tw.Model(tw.RacingDiffusion(), **rates)

    formulas = ["kernel.rate ~ trial", "learner.gain ~ trial"]
    actual = tw.with_formulas(build_model(tw.ChoiceKernel(), None), formulas)
    assert actual == build_model(tw.ChoiceKernel(rate=REGRESSION), REGRESSION)


def test_an_intercept_adds_forgetting_and_an_unknown_setting_is_refused():
    table = tw.simulate("rl-softmax", trials=30, seed=0)
    trials, model = tw.read(table, **table.attrs["columns"]), tw.preset("rl-softmax")
    assert (
        "learner.decay.Intercept" in bind_model(tw.with_formulas(model, "learner.decay ~ 1"), trials).priors
    )
    with pytest.raises(tw.InputError, match=r"no parameter 'learner\.speed'"):
        bind_model(tw.with_formulas(model, "learner.speed ~ 1"), trials)
