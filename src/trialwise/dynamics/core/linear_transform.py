"""Static parameters with a correlated prior, as a linear function of independent coordinates."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from trialwise.arrays import Array, Arrays


@dataclass(frozen=True, eq=False)
class LinearTransform:
    """The affine map parameters = `matrix` @ coordinates + `offset`.

    Attributes
    ----------
    names
        The static parameters. Each coordinate is stored under the name of the parameter in its row.
    matrix
        (parameter, coordinate), upper triangular.
    offset
        (parameter,).
    groups
        Coordinates with the same entry are an arbitrary basis of one factor's contrasts, so pooling gives
        them one population SD.
    """

    names: tuple[str, ...]
    matrix: Array
    offset: Array
    groups: tuple[int, ...]

    def compute_parameters(self, coordinates: Arrays, fixed: Arrays) -> dict[str, Array]:
        """Map coordinates to parameters.

        Parameters
        ----------
        coordinates
            A (batch,) array for each of `names`.
        fixed
            Values imposed on some parameters. Their coordinates are solved for, which shifts the rows above.

        Returns
        -------
        dict of str to Array
            A (batch,) array for each of `names`.
        """
        rows = np.array(np.broadcast_arrays(*(coordinates[name] for name in self.names)), dtype=float)
        for row, name in reversed(list(enumerate(self.names))):
            if name in fixed:
                remainder = self.matrix[row, row + 1 :] @ rows[row + 1 :] + self.offset[row]
                rows[row] = (fixed[name] - remainder) / self.matrix[row, row]
        return dict(zip(self.names, self.matrix @ rows + self.offset[:, None], strict=True))

    def compute_coordinates(self, parameters: Arrays) -> dict[str, Array]:
        """Invert `compute_parameters`."""
        rows = np.array(np.broadcast_arrays(*(parameters[name] for name in self.names)), dtype=float)
        return dict(zip(self.names, np.linalg.solve(self.matrix, rows - self.offset[:, None]), strict=True))

    @property
    def log_determinant(self) -> float:
        """The log of the Jacobian determinant."""
        return float(np.log(np.diagonal(self.matrix)).sum())


def compute_coordinates(transforms: Iterable[LinearTransform], parameters: Arrays) -> dict[str, Array]:
    """Replace the `parameters` that the `transforms` correlate by their independent coordinates."""
    coordinates = dict(parameters)
    for transform in transforms:
        coordinates |= transform.compute_coordinates(parameters)
    return coordinates
