import runpy
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def pinned_simulation_seed():
    """Make `simulate` reproducible where a test gives no seed. Yields the real `draw_seed`."""
    from trialwise.workflows import simulate

    draw_seed = simulate.draw_seed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulate, "draw_seed", lambda: 0)
        yield draw_seed


@pytest.fixture(scope="session")
def reference_directory():
    """The directory of reference values, which were computed without this package."""
    return Path(__file__).parent / "reference"


@pytest.fixture(scope="session")
def shared():
    """The directory whose `data` holds the public data sets. Skips the test if it does not exist."""
    directory = Path(__file__).parents[2] / "shared"
    if not directory.is_dir():
        pytest.skip("the public data sets are not in ../shared")
    return directory


@pytest.fixture(scope="session")
def simulated_data_directory(tmp_path_factory):
    """A directory of simulated stand-ins for the public data sets that the manual reads."""
    directory = tmp_path_factory.mktemp("simulated_data")
    runpy.run_path(str(Path(__file__).with_name("simulated_data.py")))["write_simulated_data"](directory)
    return directory
