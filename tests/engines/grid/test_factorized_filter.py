"""The factorized filter, against the same projection written on the whole grid."""

import numpy as np
import pytest
from scipy import special

import trialwise as tw
from trialwise.discretization.node_mapping import SinhNodeMapping
from trialwise.dynamics.core.expressions import Latents
from trialwise.engines.grid import layout
from trialwise.engines.grid.factorized_filter import FactorizedFilter
from trialwise.engines.grid.layout import Grid
from trialwise.models.binding import bind_model

PATHS = {
    "drift": tw.LevyFlight(0.3, 1.4, bounds=(0, 4)),
    "threshold": tw.JumpingWalk(0.1, 0.05, bounds=(0.7, 2)),
    "nondecision": tw.RandomWalk(0.02, bounds=(0.1, 0.5)),
}


def run_projected_filter(bound, grid, statics):
    """The (trial,) log predictive likelihoods, with the first path made independent after each trial."""
    names, nodes = list(grid.nodes), list(grid.nodes.values())
    mesh = np.meshgrid(*(axis.values for axis in nodes), indexing="ij")
    paths = {name: values.reshape(-1, 1) for name, values in zip(names, mesh, strict=True)}
    parameters = bound.evaluate_parameters(Latents(statics, paths))
    log_likelihoods = bound.likelihood.compute_pointwise_log_likelihood(parameters, statics)
    latent_paths = [bound.latent_paths[name] for name in names]
    pairs = list(zip(latent_paths, nodes, strict=True))
    matrices = [
        path.compute_transition_matrices(axis, statics)[path.distinct_transitions[1][1]]
        for path, axis in pairs
    ]
    state = np.einsum("i,j,k", *(axis.spread(path.space.start) for path, axis in pairs))
    terms = []
    for log_likelihood in log_likelihoods.T.reshape(-1, *state.shape):
        terms.append(special.logsumexp(log_likelihood, b=state))
        state = state * np.exp(log_likelihood - terms[-1])
        state = np.einsum("i,jk->ijk", state.sum(axis=(1, 2)), state.sum(axis=0))
        state = np.einsum("ijk,ia,jb,kc->abc", state, *matrices, optimize=True)
    return terms


@pytest.mark.parametrize("max_segment_cells", [2**26, 3000])
@pytest.mark.parametrize("variability", [False, True], ids=["pair tables", "dense tables"])
def test_a_pass_equals_the_projected_recursion(monkeypatch, variability, max_segment_cells):
    monkeypatch.setattr(layout, "MAX_SEGMENT_CELLS", max_segment_cells)
    values = {"drift": 1.5, "threshold": 1.3, "nondecision": 0.3}
    table = tw.simulate("stationary", trials=20, values=values, seed=4)[["rt", "correct"]].astype(float)
    table.loc[7] = np.nan
    bound = bind_model(tw.Model(tw.Diffusion(variability=variability), **PATHS), tw.read(table))
    nodes = {
        name: SinhNodeMapping.from_interval(path.space, *path.space.bounds).build_nodes(count)
        for (name, path), count in zip(bound.latent_paths.items(), (7, 5, 11), strict=True)
    }
    grid, scores = Grid.from_nodes(nodes, len(table)), np.zeros((2, len(bound.priors)))
    expected = run_projected_filter(bound, grid, bound.compute_statics(scores[:1]))
    # The second pass must not depend on the state that the first one leaves.
    for actual in FactorizedFilter(bound, grid).compute_pointwise_log_likelihood(scores):
        assert actual == pytest.approx(expected, abs=1e-3)
