import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.models.binding import bind_model

FRAME = pd.DataFrame(np.random.default_rng(0).uniform(0.3, 1, (30, 3)), columns=["a", "b", "rt"])
TRIALS = tw.read(FRAME.assign(choice=[0, 1] * 15))


def bind_preset(name, covariates):
    return bind_model(tw.with_formulas(tw.preset(name), f"state ~ {covariates}"), TRIALS)


@pytest.mark.parametrize(
    ("covariates", "expected"),
    [
        ("1 + a + b", ["a", "b"]),
        ("a*b", ["a", "b", "a * b"]),
        ("a + a:b", ["a", "a * b"]),
        ("log(a) * b", ["log(a)", "b", "log(a) * b"]),
        ("2 * a + (a * b)", ["2 * a", "(a * b)"]),
    ],
)
def test_each_term_has_its_own_slope(covariates, expected):
    names = bind_preset("glm-hmm-2", covariates).priors
    assert [name.partition(":")[2] for name in names if name.startswith("state[0].to_1:")] == expected


@pytest.mark.parametrize(
    ("name", "covariates", "message"),
    [
        ("glm-hmm-2", "lag(choice, fill=0)", r"cannot use lag\(\)"),
        ("glm-hmm-2", "C(a)", r"cannot use C\(\)"),
        ("glm-hmm-2", "1", "no covariate"),
        ("two-state", "a + b", r"has 2 terms.*'state ~ \(a \+ b\)'"),
    ],
)
def test_unsupported_terms_are_named(name, covariates, message):
    with pytest.raises(tw.InputError, match=message):
        bind_preset(name, covariates)
