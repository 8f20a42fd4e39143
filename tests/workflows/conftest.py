import sys

import pytest

import trialwise as tw


@pytest.fixture(scope="session")
def table():
    return tw.simulate(
        "stationary", 3, 60, values={"drift": 1.5, "threshold": 1.4, "nondecision": 0.3}, seed=0
    )


@pytest.fixture(scope="session")
def models():
    return {"free": tw.Model(tw.Diffusion()), "fixed": tw.Model(tw.Diffusion(), nondecision=0.3)}


@pytest.fixture(scope="session")
def study(table, models, tmp_path_factory):
    return tw.fit(
        table,
        models,
        seed=1,
        jobs=1,
        out=tmp_path_factory.mktemp("study"),
        pictures=False,
        shuffle=False,
        report=False,
    )


USER_MODEL_SOURCE = """
from dataclasses import dataclass

import numpy as np
import trialwise as tw
from user_constants import SD


@dataclass(frozen=True)
class Level(tw.ObservationModel):
    timed = True

    def parameters(self, trials, time_scale):
        return {"level": tw.Parameter(tw.Normal(0, 1))}

    def outcomes(self, trials):
        return {"rt": trials["rt"]}

    def responses(self, trials):
        return 1

    def sample(self, data, parameters, rng):
        return {"rt": rng.normal(parameters["level"], SD)}

    def log_density(self, data, parameters):
        if data["rt"].max() > 9:
            raise ZeroDivisionError("too slow")
        return -0.5 * ((data["rt"] - parameters["level"]) / SD) ** 2 - np.log(SD * np.sqrt(2 * np.pi))


level = tw.Model(Level(), lapse=0)
"""


@pytest.fixture
def user_model_path(tmp_path, monkeypatch):
    """A user's model, in a file that imports a sibling module."""
    (tmp_path / "user_constants.py").write_text("SD = 0.25\n")
    (tmp_path / "user_model.py").write_text(USER_MODEL_SOURCE)
    yield tmp_path / "user_model.py"
    sys.modules.pop("user_constants", None)
