"""One pass on one grid, against enumeration and the Kalman smoother."""

import itertools
import weakref

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import trialwise as tw
from trialwise.discretization.node_mapping import SinhNodeMapping
from trialwise.engines.grid import kernels, layout
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.layout import Grid
from trialwise.models.binding import bind_model


def build_grid(bound, counts, **options):
    nodes = {
        name: SinhNodeMapping.from_interval(
            latent_path.space, *latent_path.space.landing.quantile([0.2, 0.8])
        ).build_nodes(count)
        for (name, latent_path), count in zip(bound.latent_paths.items(), counts, strict=True)
    }
    return Grid.from_nodes(nodes, len(bound.trials), **options)


def compute_median_statics(bound):
    return bound.compute_statics(np.zeros((1, len(bound.priors))))


def enumerate_paths(bound, grid):
    """Every path through the nodes, as (path, trial) indices by name, and its log joint probability."""
    statics, trials = compute_median_statics(bound), len(bound.trials)
    paths_by_name = {
        name: np.array(list(itertools.product(range(len(n)), repeat=trials)))
        for name, n in grid.nodes.items()
    }
    combinations = np.indices([len(paths) for paths in paths_by_name.values()]).reshape(
        len(paths_by_name), -1
    )
    paths = {
        name: paths_by_name[name][combination]
        for name, combination in zip(paths_by_name, combinations, strict=True)
    }
    log_prior = 0
    for name, path in paths.items():
        latent_path, nodes = bound.latent_paths[name], grid.nodes[name]
        steps = latent_path.compute_transition_matrices(nodes, statics)[
            latent_path.distinct_transitions[1][1:], path[:, :-1], path[:, 1:]
        ]
        with np.errstate(divide="ignore"):
            log_prior = log_prior + np.log(
                nodes.spread(latent_path.space.start)[path[:, 0]] * steps.prod(axis=1)
            )
    values = {name: grid.nodes[name].values[path] for name, path in paths.items()}
    return paths, log_prior[:, None] + np.cumsum(bound.log_likelihood(statics, values), axis=1)


THREE_TRIALS = pd.DataFrame(
    {
        "rt": [0.62, np.nan, 0.45],
        "correct": [1, np.nan, 0],
        "trial": [1, 2, 5],
        "day": [1, 1, 2],
        "side": list("aba"),
    }
)
PATHS = {
    "drift": tw.LevyFlight(0.9, 1.4, bounds=(0, 4)),
    "threshold": tw.JumpingWalk(0.3, 0.2, bounds=(0.7, 2)),
    "nondecision": tw.RandomWalk(0.08, bounds=(0.1, 0.5)),
}
SHARED = tw.Shared("arousal", tw.RandomWalk(1.0, bounds=(-2, 2)))
MODELS = {
    "three paths": tw.Model(tw.Diffusion(), lapse=0.05, **PATHS),
    "no lapses": tw.Model(tw.Diffusion(), lapse=0, **PATHS),
    "no factors": tw.Model(tw.Diffusion(variability=True), **PATHS),
    "by condition": tw.Model(
        tw.Diffusion(), drift=tw.By("side", PATHS["drift"]), threshold=PATHS["threshold"]
    ),
    "shared": tw.Model(tw.Diffusion(), drift=PATHS["drift"] + 0.5 * SHARED, threshold=1.3 + 0.2 * SHARED),
}


@pytest.mark.parametrize("deadline", [None, 0.9])
@pytest.mark.parametrize("model", MODELS)
def test_a_pass_equals_the_sum_over_all_paths(model, deadline):
    trials = tw.read(THREE_TRIALS, trial="trial", session="day", deadline=deadline)
    bound = bind_model(MODELS[model], trials)
    grid = build_grid(bound, [3, 3, 4][-len(bound.latent_paths) :])
    paths, joint = enumerate_paths(bound, grid)
    draws = 4000
    result = GridFilter(bound, grid).smooth_paths(
        compute_median_statics(bound), draws, np.random.default_rng(1)
    )

    assert np.cumsum(result.log_predictive) == pytest.approx(special.logsumexp(joint, axis=0), abs=1e-5)
    weights = special.softmax(joint, axis=0)
    for name, path in paths.items():
        for t in range(3):
            assert result.smoothed[name][t] == pytest.approx(
                np.bincount(path[:, t], weights[:, -1]), abs=1e-5
            )
            assert result.filtered[name][t] == pytest.approx(np.bincount(path[:, t], weights[:, t]), abs=1e-5)
        assert result.predicted[name][2] == pytest.approx(np.bincount(path[:, 2], weights[:, 1]), abs=1e-5)
    # Joint draws: the table of any two paths, on the first and on the last trial.
    for first, second in itertools.product(paths, repeat=2):
        expected = np.bincount(4 * paths[first][:, 0] + paths[second][:, 2], weights[:, -1], 16)
        actual = np.bincount(
            4 * result.path_indices[first][:, 0] + result.path_indices[second][:, 2], minlength=16
        )
        low, high = stats.binom.interval(1 - 1e-6, draws, expected)
        assert np.all((low <= actual) & (actual <= high))


@pytest.fixture(scope="module")
def bound_model():
    table = tw.simulate(tw.Model(tw.Diffusion(), drift=2.0, threshold=1.3, nondecision=0.3), 1, 60, seed=3)
    return bind_model(MODELS["three paths"], tw.read(table))


def test_segments_and_double_precision_change_nothing(bound_model, monkeypatch):
    def smooth_on_grid(**options):
        model = GridFilter(bound_model, build_grid(bound_model, [11, 9, 13], **options))
        return model, model.smooth_paths(compute_median_statics(bound_model), 20, np.random.default_rng(0))

    _, unsegmented = smooth_on_grid()
    _, double = smooth_on_grid(cutoff=1e-200)
    monkeypatch.setattr(layout, "MAX_SEGMENT_CELLS", 20_000)
    model, segmented = smooth_on_grid()
    assert len(model.grid.segments) > 3
    assert model.compute_log_predictive(compute_median_statics(bound_model)) == pytest.approx(
        unsegmented.log_predictive
    )
    assert double.log_predictive == pytest.approx(unsegmented.log_predictive, abs=1e-5)
    for name in bound_model.latent_paths:
        assert segmented.smoothed[name] == pytest.approx(unsegmented.smoothed[name])
        assert double.smoothed[name] == pytest.approx(unsegmented.smoothed[name], abs=1e-5)
        assert np.array_equal(segmented.path_indices[name], unsegmented.path_indices[name])


@given(st.integers(0, 2**32), st.tuples(st.integers(6, 20), st.integers(6, 20), st.integers(6, 45)))
def test_windows_and_bands_act_as_zeros_in_a_dense_filter(bound_model, seed, counts):
    rng, trials = np.random.default_rng(seed), 6
    bound = bind_model(bound_model.model.replace(lapse=0.2), bound_model.trials.take(np.arange(trials)))
    statics = compute_median_statics(bound)
    full = build_grid(bound, counts)
    windows = np.stack(
        [rng.integers(0, 3, (trials, 2)), rng.integers(4, counts[:2], (trials, 2), endpoint=True)], 2
    )
    grid = Grid(full.nodes, windows, probability_cutoff=10 ** rng.uniform(-8, -2.5))
    mesh = np.meshgrid(*(nodes.values for nodes in grid.nodes.values()), indexing="ij")
    likelihood = np.exp(
        bound.log_likelihood(statics, {k: v.reshape(-1, 1) for k, v in zip(grid.nodes, mesh, strict=True)})
    )
    matrices = [
        latent_path.compute_transition_matrices(grid.nodes[name], statics)[0]
        for name, latent_path in bound.latent_paths.items()
    ]
    matrices = [np.where(matrix < grid.probability_cutoff, 0, matrix) for matrix in matrices]
    state = np.einsum(
        "i,j,k",
        *(
            grid.nodes[name].spread(latent_path.space.start)
            for name, latent_path in bound.latent_paths.items()
        ),
    )
    expected = []
    for t, ((low0, high0), (low1, high1)) in enumerate(windows):
        inside = np.zeros(counts)
        inside[low0:high0, low1:high1] = 1
        state = state * inside * likelihood[:, t].reshape(counts)
        expected.append(np.log(state.sum()))
        state = np.einsum("ijk,ia,jb,kc->abc", state / state.sum(), *matrices, optimize=True)
    assert GridFilter(bound, grid).compute_log_predictive(statics) == pytest.approx(expected, abs=2e-5)


def test_bands_cover_every_entry_and_are_monotonic():
    matrices = (np.random.default_rng(0).random((30, 9, 9)) < 0.15).astype(np.float32)
    bands = kernels.compute_bands(matrices)
    matrix_index, source, target = np.nonzero(matrices)
    assert np.all((bands[matrix_index, 0, target] <= source) & (source < bands[matrix_index, 1, target]))
    assert np.all(np.diff(bands, axis=2) >= 0)


def test_a_pass_restores_the_floating_point_mode(bound_model):
    GridFilter(bound_model, build_grid(bound_model, [6, 6, 8])).compute_log_predictive(
        compute_median_statics(bound_model)
    )
    assert np.float32(1e-38) * np.float32(0.01) > 0


def test_a_filter_has_no_reference_cycle():
    model = tw.Model(tw.Diffusion(), drift=tw.RandomWalk())
    bound = bind_model(model, tw.read(tw.simulate(model, trials=5, seed=1)))
    grid_filter = GridFilter(bound, build_grid(bound, [8]))
    grid_filter.compute_pointwise_log_likelihood(np.zeros((1, len(bound.priors))))
    reference = weakref.ref(grid_filter)
    del grid_filter
    assert reference() is None
