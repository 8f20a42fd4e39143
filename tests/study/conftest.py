import pytest

import trialwise as tw

USER_MODEL_SOURCE = """
from dataclasses import dataclass

import trialwise as tw


@dataclass(frozen=True)
class Level(tw.ObservationModel):
    timed = False

    def parameters(self, trials, time_scale):
        return {"level": tw.Parameter(tw.Normal(0, 1))}

    def outcomes(self, trials):
        return {"y": trials["rt"]}

    def sample(self, data, parameters, rng):
        return {"y": rng.normal(parameters["level"])}

    def log_density(self, data, parameters):
        return -0.5 * (data["y"] - parameters["level"]) ** 2


level = tw.Model(Level())
"""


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
    out = tmp_path_factory.mktemp("study")
    return tw.fit(table, models, seed=1, jobs=1, out=out, pictures=False, shuffle=False, report=False)


@pytest.fixture
def read_files():
    """A function that returns the bytes of every file under a directory, by relative path."""
    return lambda directory: {
        path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


@pytest.fixture
def user_model_path(tmp_path):
    """A Python file that defines the model `level`, with a user-defined observation model."""
    path = tmp_path / "user_model.py"
    path.write_text(USER_MODEL_SOURCE)
    return path
