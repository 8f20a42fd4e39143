import json

import pytest

import trialwise as tw
from trialwise.models.code_fingerprint import compute_code_digest
from trialwise.models.formula_allowlist import is_safe_formula
from trialwise.models.presets import PRESETS
from trialwise.models.serialization import deserialize_model, find_user_code, serialize_model

MODELS = [tw.preset(name, as_published=as_published) for name in PRESETS for as_published in (False, True)]
MODELS.append(
    tw.Model(
        tw.Diffusion(),
        drift=tw.Regression("C(x)", priors={"own": tw.Normal().within(0, float("inf"))}) + tw.RandomWalk(),
        threshold=tw.By("x", tw.RandomWalk(bounds=[1, 2])),
    )
)


def test_built_in_models_round_trip_through_strict_json():
    for model in MODELS:
        description = json.loads(json.dumps(serialize_model(model), allow_nan=False))
        assert find_user_code(description, ["x"]) is None
        assert deserialize_model(description) == model


@pytest.mark.parametrize(
    "name",
    [
        "os.system",
        "trialwise.workflows.fit_task.Path",
        "trialwise.__main__.main",
        "trialwise.no.Thing",
        "trialwise.cli.main",
    ],
)
def test_unregistered_tags_are_not_deserialized(name):
    with pytest.raises(tw.InputError, match="does not have"):
        deserialize_model({"component": name, "fields": {}})


SOURCE = """
import numba
import numpy as np
import scipy.stats
TABLE = np.array([1, 2])
UNUSED = 5
NOISE = scipy.stats.gamma(8)

@numba.njit
def kernel(x):
    return x * 3

class Base:
    width = 4

class Component(Base):
    @property
    def size(self):
        return [v + 6 for v in TABLE]

    @staticmethod
    def run(x, step=7):
        return kernel(x) if x in {"a", "b"} else np.sin(Component, NOISE)
"""


def compute_source_digest(source):
    variables = {"__name__": "notebook"}
    exec(source, variables)
    return compute_code_digest(variables["Component"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("[1, 2]", "[1, 9]"),
        ("* 3", "+ 3"),
        ("= 4", "= 9"),
        ("+ 6", "+ 9"),
        ("=7", "=9"),
        ("sin", "cos"),
        ("(8)", "(9)"),
        ('"b"', '"c"'),
    ],
)
def test_digest_changes_with_referenced_code_and_values(old, new):
    assert compute_source_digest(SOURCE.replace(old, new)) != compute_source_digest(SOURCE)


def test_digest_ignores_comments_and_unreferenced_values():
    assert compute_source_digest("\n# a comment\n" + SOURCE.replace("= 5", "= 9")) == compute_source_digest(
        SOURCE
    )


COLUMNS = ["x", "key.rt", "stim type", "id"]


@pytest.mark.parametrize(
    "formula",
    [
        "0 + C(x, Treatment('a')) * key.rt",
        "np.log(x + 1e-3):`stim type`",
        "lag(x, fill=0.5) + I(id ** 2 >= 1)",
    ],
)
def test_allowlist_accepts_common_formulas(formula):
    assert is_safe_formula(formula, COLUMNS)


@pytest.mark.parametrize(
    "formula",
    [
        "eval('1')",
        "id(x)",
        "np.load('f')",
        "C(x, eval)",
        "I(x).to_csv('f')",
        "I(x) . T",
        "(id)(x)",
        "x.to_csv",
        "I(f'{x}')",
        "I('a'.join)",
        "I(lambda: 1)",
        "I([y for y in x])",
        "I(log := eval)",
        "C(x, levels=[id][0] (x))",
    ],
)
def test_allowlist_rejects_arbitrary_code(formula):
    assert not is_safe_formula(formula, COLUMNS)
