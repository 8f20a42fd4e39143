import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.discretization.node_mapping import SinhNodeMapping
from trialwise.engines.grid import likelihood_tables
from trialwise.engines.grid.kernels import DENSE_TABLE
from trialwise.engines.grid.layout import Grid
from trialwise.engines.grid.likelihood_tables import LikelihoodTableBuilder
from trialwise.models.binding import bind_model
from trialwise.models.recording import annotate_recording

TRIAL_COUNT = 70
WALKS = {"drift": tw.RandomWalk(), "threshold": tw.RandomWalk()}
MODELS = {
    "factored": tw.with_formulas(tw.preset("random-walk"), ["drift ~ level", "nondecision ~ level"]),
    "dense": tw.Model(tw.Diffusion("choice"), bias=tw.RandomWalk(), **WALKS),
    "two paths": tw.Model(
        tw.LinearBallistic("accuracy"), rate_correct=tw.RandomWalk(), threshold=tw.RandomWalk()
    ),
}


def build_case(model, cutoff=1e-30, tick=1e-9):
    rng = np.random.default_rng(0)
    table = {
        "rt": tick * np.rint((0.3 + rng.gamma(2, 0.2, TRIAL_COUNT)) / tick),
        **{name: rng.choice(["l", "r"], TRIAL_COUNT) for name in ("choice", "stimulus", "level")},
    }
    arguments = {"choice": "choice", "upper": "r", "stimulus": "stimulus"}
    trials = tw.read(pd.DataFrame(table), **arguments)
    bound = bind_model(model, annotate_recording(trials, [model]))
    nodes = {
        name: SinhNodeMapping.from_interval(path.space, *path.space.landing.quantile([0.2, 0.8])).build_nodes(
            9
        )
        for name, path in bound.latent_paths.items()
    }
    ranges = {name: np.sort(rng.choice(nodes[name].values, (2, TRIAL_COUNT)), axis=0) for name in nodes}
    statics = bound.compute_statics(rng.normal(size=(1, len(bound.priors))))
    return bound, Grid.from_nodes(nodes, TRIAL_COUNT, ranges, cutoff), statics


def read_table(tables, trial, shape):
    if tables.table_kinds[trial] == DENSE_TABLE:
        return tables.dense_tables[tables.dense_offsets[trial] :][: np.prod(shape)].reshape(shape)
    first, second, third = (pair[trial] for pair in tables.pair_tables)
    rows, columns = slice(shape[0]), slice(shape[1])
    return np.einsum("ij,ik,jk->ijk", first[rows, columns], second[rows], third[columns], dtype=float)


@pytest.mark.parametrize(("cutoff", "tolerance"), [(1e-30, 1e-4), (1e-300, 1e-11)])
@pytest.mark.parametrize("tick", [1e-9, 1 / 60, 0.1])
@pytest.mark.parametrize("name", MODELS)
def test_windowed_tables_equal_the_likelihood_at_their_nodes(name, tick, cutoff, tolerance, monkeypatch):
    monkeypatch.setattr(likelihood_tables, "CHUNK_CELLS", 5000)
    bound, grid, statics = build_case(MODELS[name], cutoff, tick)
    assert bool(bound.likelihood.node_count) == (tick > 0.01)
    builder = LikelihoodTableBuilder(bound, grid)
    tables, log_scale = builder.build_tables(builder.evaluate_parameters(statics), range(5, TRIAL_COUNT))
    mesh = np.meshgrid(*(nodes.values for nodes in grid.nodes.values()), indexing="ij")
    paths = {name: values.reshape(-1, 1) for name, values in zip(grid.nodes, mesh, strict=True)}
    likelihood = np.exp(bound.log_likelihood(statics | {"lapse": np.zeros(1)}, paths))
    likelihood = likelihood.reshape(*grid.shape[:2], -1, TRIAL_COUNT)

    for row, trial in enumerate(range(5, TRIAL_COUNT)):
        expected = likelihood[slice(*grid.windows[trial, 0]), slice(*grid.windows[trial, 1]), :, trial]
        table = read_table(tables, row, (*grid.window_widths[trial], grid.shape[2]))
        actual = table[..., : expected.shape[2]] * np.exp(log_scale[row])
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=1e-20)


def test_tables_are_reused_only_while_their_static_parameters_are_equal():
    bound, grid, statics = build_case(MODELS["factored"])
    builder, segment = LikelihoodTableBuilder(bound, grid), range(TRIAL_COUNT)
    table_statics = set().union(*(expression.statics for expression in bound.parameters.values()))
    previous = builder.build_tables(builder.evaluate_parameters(statics), segment)
    for name in bound.priors:
        statics = statics | {name: statics[name] * 0.9}
        result = builder.build_tables(builder.evaluate_parameters(statics), segment)
        fresh_builder = LikelihoodTableBuilder(bound, grid)
        _, expected = fresh_builder.build_tables(fresh_builder.evaluate_parameters(statics), segment)
        np.testing.assert_array_equal(result[1], expected)
        assert (result is previous) == (name not in table_statics)
        previous = result
