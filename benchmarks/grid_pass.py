"""CPU time of one forward pass, compared with bayesloop on the same nodes and data.

    python benchmarks/grid_pass.py [--peer-python PYTHON]

The grid has 33 drifts, 48 thresholds and non-decision times 10 ms apart; the data are 768 simulated trials.
The peer runs in a separate environment: that of --peer-python, or else one that uv creates.
It receives the density's three tables precomputed, so its time covers only its forward pass.
"""

import argparse
import json
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from timing import build_peer_command, time_fastest_call


class Axis(NamedTuple):
    bounds: tuple[float, float]
    node_count: int
    sigma: float
    simulation_bounds: tuple[float, float]


TRIAL_COUNT = 768
AXES = {
    "nondecision": Axis((0, 0.6), 61, 0.022, (0.25, 0.45)),
    "threshold": Axis((0.2, 6), 48, 0.08, (0.8, 1.8)),
    "drift": Axis((0, 8), 33, 0.35, (0.5, 5)),
}
PROBABILITY_CUTOFF = 1e-12
BLAS_MATRIX_SIZE = 1536


def time_peer(tables_file: str) -> float:
    import bayesloop as bl

    tables = list(np.load(tables_file).values())

    def density(data: float, nondecision: np.ndarray, threshold: np.ndarray, drift: np.ndarray) -> np.ndarray:
        return tables[0][int(data)] * tables[1][int(data)] * tables[2][int(data)]

    study = bl.Study(silent=True)
    study.load_data(np.arange(TRIAL_COUNT), silent=True)
    nodes = [item for name, axis in AXES.items() for item in (name, bl.cint(*axis.bounds, axis.node_count))]
    walks = [
        bl.tm.GaussianRandomWalk(f"sigma_{name}", axis.sigma, target=name) for name, axis in AXES.items()
    ]
    study.set(bl.om.NumPy(density, *nodes), bl.tm.CombinedTransitionModel(*walks), silent=True)
    return time_fastest_call(lambda: study.fit(evidence_only=True, silent=True), repeat_count=2)


def count_multiplications(window_widths: np.ndarray, lane_count: int) -> float:
    """Return the multiplications of a pass with dense transition matrices within the windows."""
    current = window_widths.T
    previous = np.vstack([window_widths[:1], window_widths[:-1]]).T
    per_output_row = (previous[0] + current[1]) * previous[1] + current[1] * lane_count
    return float((per_output_row * current[0]).sum() * lane_count)


def compare_with_peer(peer_command: list[str]) -> None:
    from threadpoolctl import threadpool_limits

    import trialwise as tw
    from trialwise.dynamics.core.nodes import Nodes
    from trialwise.engines.grid.forward_backward import GridFilter
    from trialwise.engines.grid.layout import Grid
    from trialwise.engines.grid.pilot import PilotMarginals
    from trialwise.models.binding import bind_model

    threadpool_limits(1)
    base_model = tw.Model(tw.Diffusion(), lapse=0)
    true_paths = {
        name: tw.RandomWalk(axis.sigma, bounds=axis.simulation_bounds) for name, axis in AXES.items()
    }
    trials = tw.read(tw.simulate(base_model.replace(**true_paths), 1, TRIAL_COUNT, seed=1))
    paths = {name: tw.RandomWalk(axis.sigma, bounds=axis.bounds) for name, axis in AXES.items()}
    bound = bind_model(base_model.replace(**paths), trials)
    nodes = {}
    for name, axis in AXES.items():
        values, spacing = np.linspace(*axis.bounds, axis.node_count, retstep=True)
        nodes[name] = Nodes(values, np.full(axis.node_count, spacing))
    statics = bound.compute_statics(np.zeros((1, 0)))

    mesh = dict(zip(nodes, np.ix_(*(axis.values for axis in nodes.values())), strict=True))
    data = {name: column[:, None, None, None] for name, column in bound.likelihood.data.items()}
    with tempfile.TemporaryDirectory() as directory:
        tables_file = Path(directory, "tables.npz")
        np.savez(tables_file, *map(np.exp, bound.model.observation.factors(data, mesh)))
        output = subprocess.check_output([*peer_command, __file__, "--as-peer", tables_file])
    peer_seconds = json.loads(output.splitlines()[-1])
    print(f"bayesloop: {peer_seconds:.3f} s")

    def run_uncached_pass(grid: Grid) -> float:
        return GridFilter(bound, grid).compute_log_predictive(statics).sum()

    full_grid = Grid.from_nodes(nodes, TRIAL_COUNT, None, PROBABILITY_CUTOFF)
    marginals = PilotMarginals.from_filter(
        GridFilter(bound, full_grid), {}, np.zeros((1, 0)), np.random.default_rng(0)
    )
    value_ranges = {name: marginals.compute_value_ranges(name, 0.002 / TRIAL_COUNT) for name in nodes}
    windowed_grid = Grid.from_nodes(nodes, TRIAL_COUNT, value_ranges, PROBABILITY_CUTOFF)
    for name, grid in {"every node": full_grid, "windows": windowed_grid}.items():
        uncached_seconds = time_fastest_call(partial(run_uncached_pass, grid))
        seconds = time_fastest_call(partial(GridFilter(bound, grid).compute_log_predictive, statics))
        print(
            f"{name}: {seconds:.3f} s, {peer_seconds / seconds:.1f} times; "
            f"{uncached_seconds:.3f} s with tables; log likelihood {run_uncached_pass(grid):.3f}"
        )

    # Fixed windows and large steps make the transition matrices dense.
    windows = np.tile([[20, 44], [0, 24]], (TRIAL_COUNT, 1, 1))
    dense_grid = replace(windowed_grid, windows=windows, probability_cutoff=1e-30)
    large_steps = statics | {f"{name}.sigma": 10 * statics[f"{name}.sigma"] for name in AXES}
    dense_seconds = time_fastest_call(
        partial(GridFilter(bound, dense_grid).compute_log_predictive, large_steps)
    )
    gigaflops = 2 * count_multiplications(dense_grid.window_widths, dense_grid.shape[2]) / dense_seconds / 1e9
    matrix = np.ones((BLAS_MATRIX_SIZE, BLAS_MATRIX_SIZE), np.float32)
    blas_gigaflops = 2 * BLAS_MATRIX_SIZE**3 / time_fastest_call(lambda: matrix @ matrix) / 1e9
    print(f"a dense pass: {gigaflops:.0f} GFLOP/s; a large BLAS product: {blas_gigaflops:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", help="a Python that has bayesloop")
    parser.add_argument("--as-peer", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(time_peer(options.as_peer)))
    else:
        compare_with_peer(build_peer_command(options.peer_python, "bayesloop"))


if __name__ == "__main__":
    main()
