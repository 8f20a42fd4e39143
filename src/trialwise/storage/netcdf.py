"""Writing groups of arrays as a checksummed netCDF-4 file."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import h5py

from trialwise.arrays import Array
from trialwise.storage.checksums import make_trailer

# A compressed variable needs a chunk index of about 2 kB, and more time to write.
MIN_COMPRESSED_BYTES = 32_768
# The name by which netCDF-4 marks a dimension scale that holds no values.
_DIMENSION_WITHOUT_COORDINATE = "This is a netCDF dimension but not a netCDF variable."


@dataclass(frozen=True)
class Variable:
    """A netCDF variable. `compressible` marks values that often repeat, unlike random draws."""

    dimensions: tuple[str, ...]
    values: Array
    attributes: Mapping[str, str] = field(default_factory=dict)
    compressible: bool = False


type Variables = dict[str, Variable]


def encode_netcdf(attributes: Mapping[str, Any], groups: Mapping[str, Variables]) -> bytes:
    """Return the contents of a file with the root `attributes` and `groups`, followed by their checksum."""
    # netCDF-4 is HDF5 with dimension scales. h5netcdf takes as long to write these as a quick fit takes, and
    # `DataTree.to_netcdf` asks the scheduler for a lock inside a Dask worker.
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", track_order=True, libver=("v108", "v108")) as file:
        file.attrs.update(attributes)
        for group_name, variables in groups.items():
            _write_variables(file.create_group(group_name, track_order=True), variables)
    trailer = make_trailer(buffer.getbuffer())
    buffer.seek(0, io.SEEK_END)
    buffer.write(trailer)
    return buffer.getvalue()


def _write_variables(group: h5py.Group, variables: Variables) -> None:
    datasets: dict[str, h5py.Dataset] = {}
    sizes: dict[str, int] = {}
    for name, variable in variables.items():
        options = {}
        if variable.compressible and variable.values.nbytes >= MIN_COMPRESSED_BYTES:
            options = {"compression": "gzip", "compression_opts": 1}
        datasets[name] = group.create_dataset(name, data=variable.values, track_order=True, **options)
        datasets[name].attrs.update(variable.attributes)
        sizes.update(zip(variable.dimensions, variable.values.shape, strict=True))
    for dimension, size in sizes.items():
        if dimension in variables:
            datasets[dimension].make_scale(dimension)
        else:
            datasets[dimension] = group.create_dataset(dimension, (size,), "f4", track_order=True)
            datasets[dimension].make_scale(f"{_DIMENSION_WITHOUT_COORDINATE}{size:10}")
    for name, variable in variables.items():
        if name not in sizes:
            for index, dimension in enumerate(variable.dimensions):
                datasets[name].dims[index].attach_scale(datasets[dimension])
