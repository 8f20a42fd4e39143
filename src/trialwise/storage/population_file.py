"""One model's pooled result as a netCDF file: its table rows and its joint draws."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from trialwise.arrays import Array
from trialwise.errors import InputError
from trialwise.storage.checksums import verify_trailer
from trialwise.storage.netcdf import Variable, encode_netcdf

POPULATION_FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class PopulationDraws:
    """Joint draws of a population and its subjects, ordered by chain.

    Attributes
    ----------
    quantities : DataFrame
        One row for each draw, and one column for each row of population.csv.
    subject_parameters : dict of str to ndarray of shape (draw, subject)
    chain_count : int
    """

    quantities: pd.DataFrame
    subject_parameters: dict[str, Array]
    chain_count: int


def encode_population(key: str, tables: dict[str, Any], draws: PopulationDraws) -> bytes:
    """Return the file's contents. `key` is a digest of its inputs, and `tables` holds JSON data."""
    contents = {
        "quantities": list(draws.quantities),
        "parameters": list(draws.subject_parameters),
        "chain_count": draws.chain_count,
    }
    attributes = {
        "trialwise_population_format": POPULATION_FORMAT_VERSION,
        "key": key,
        "tables": json.dumps(tables),
        "contents": json.dumps(contents),
    }
    subjects = np.array(list(draws.subject_parameters.values()), dtype=np.float32)
    variables = {
        "population": Variable(("draw", "quantity"), draws.quantities.to_numpy()),
        "subjects": Variable(("parameter", "draw", "subject"), subjects),
    }
    return encode_netcdf(attributes, {"draws": variables})


@contextmanager
def _open_population(path: Path, key: str) -> Iterator[h5py.File]:
    try:
        with path.open("rb") as raw:
            if not verify_trailer(raw):
                raise ValueError("The checksum is missing.")
            with h5py.File(raw, "r") as file:
                if file.attrs["key"] != key:
                    raise ValueError("The file is from another run.")
                yield file
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is missing, damaged or from another run. Run the same fit again to replace it."
        ) from error


def read_population_tables(path: Path, key: str) -> dict[str, Any]:
    """Return the `tables` of the file at `path`. Raise `InputError` unless it is intact and has `key`."""
    with _open_population(path, key) as file:
        return json.loads(file.attrs["tables"])


def read_population_draws(path: Path, key: str, *, subjects: bool) -> PopulationDraws:
    """Return the draws of the file at `path`; those of the subjects' parameters only if `subjects`."""
    with _open_population(path, key) as file:
        contents = json.loads(file.attrs["contents"])
        quantities = pd.DataFrame(file["draws/population"][()], columns=contents["quantities"])
        parameters = (
            dict(zip(contents["parameters"], file["draws/subjects"], strict=True)) if subjects else {}
        )
        return PopulationDraws(quantities, parameters, contents["chain_count"])
