"""Missed trials and a coarse clock in each engine, against the pointwise likelihood or another engine."""

import numpy as np
import pandas as pd
import pytest
from scipy import special

import trialwise as tw
from trialwise.discretization.node_mapping import SinhNodeMapping
from trialwise.engines.grid.forward_backward import GridFilter
from trialwise.engines.grid.layout import Grid
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model
from trialwise.models.recording import annotate_recording

CONSTANTS = {"drift": 1.0, "threshold": 1.5, "nondecision": 0.3}


def read_recorded_trials(count, model):
    """Trials with timeouts and omissions, on a clock of 0.05 s."""
    table = tw.simulate("stationary", trials=count, seed=0, values=CONSTANTS)[["rt", "correct"]]
    table["rt"] = (table["rt"] * 20).round() / 20
    table[(table["rt"] > 1.2) | (np.arange(count) % 15 == 4)] = np.nan
    trials = annotate_recording(tw.read(table), [model])
    assert "clock_tick" in trials
    assert "response_limit" in trials
    return trials


@pytest.mark.parametrize("lapse", [0, 0.05])
@pytest.mark.parametrize("path_count", [1, 2, 3])
@pytest.mark.parametrize("observation", [tw.Diffusion(), tw.Diffusion(variability=True)])
def test_grid_pass_matches_a_forward_recursion_on_the_pointwise_likelihood(observation, path_count, lapse):
    walks = {name: tw.RandomWalk(sigma=0.2 * CONSTANTS[name]) for name in list(CONSTANTS)[:path_count]}
    model = tw.Model(observation, lapse=lapse, **CONSTANTS | walks)
    bound = bind_model(model, read_recorded_trials(50, model))
    nodes = {
        name: SinhNodeMapping.from_interval(path.space, *path.space.landing.quantile([0.2, 0.8])).build_nodes(
            6
        )
        for name, path in bound.latent_paths.items()
    }
    statics = bound.compute_statics(np.zeros((1, len(bound.priors))))
    mesh = np.meshgrid(*(path_nodes.values for path_nodes in nodes.values()), indexing="ij")
    terms = bound.log_likelihood(
        statics, dict(zip(nodes, (coordinates.reshape(-1, 1) for coordinates in mesh), strict=True))
    )
    state = np.ones(1)
    transition = np.ones((1, 1))
    expected = []
    for name, path in bound.latent_paths.items():
        state = np.kron(state, nodes[name].spread(path.space.start))
        transition = np.kron(
            transition,
            path.compute_transition_matrices(nodes[name], statics)[path.distinct_transitions[1][1]],
        )
    for column in terms.T:
        expected.append(special.logsumexp(column, b=state))
        state = (state * np.exp(column - expected[-1])) @ transition
    actual = GridFilter(bound, Grid.from_nodes(nodes, 50, cutoff=1e-100)).compute_log_predictive(statics)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("drift", [tw.RandomWalk(), tw.HiddenStates(2)])
@pytest.mark.slow
def test_particles_agree_with_the_grid(drift):
    model = tw.Model(tw.Diffusion(), **CONSTANTS | {"drift": drift})
    bound = bind_model(model, read_recorded_trials(80, model))
    grid, particle = (
        run_inference(bound, InferenceOptions(draws=100), np.random.default_rng(0), engine)
        for engine in ("grid", "particle")
    )
    assert particle.log_evidence == pytest.approx(grid.log_evidence, abs=0.5)


def simulate_observer(model, cues, values):
    rng = np.random.default_rng(0)
    design = {"stimulus": (rng.random(400) < 0.7) * 1, "cue": np.resize(cues, 400)}

    table = tw.simulate(
        model, design=tw.read(pd.DataFrame(design), stimulus="stimulus", cue="cue"), values=values, seed=0
    )
    missed = (table["rt"] > table["rt"].quantile(0.85)) | (rng.random(400) < 0.05)
    table.loc[missed, ["rt", "correct"]] = np.nan
    return tw.read(table[["rt", "correct", "stimulus", "cue"]], stimulus="stimulus", cue="cue")


def test_free_energy_includes_missed_trials():
    values = {"time_cost": 0.2, "sensitivity": 8.0, "nondecision": 0.3, "sd": 0.06, "determinism": 10.0}
    trials = simulate_observer("observer-dynamic", ["a"], values)
    fit = tw.fit(trials, "observer-dynamic", jobs=1)["1", "observer-dynamic"]
    variational = tw.variational_laplace(trials, "observer-dynamic")
    assert fit.error < 0.2
    assert fit.free_energy == pytest.approx(fit.log_evidence, abs=2)
    assert variational.free_energy == pytest.approx(fit.log_evidence, abs=2)
    shape, rate = variational.precision["sd"]
    assert (rate / shape) ** 0.5 == pytest.approx(0.06, abs=0.007)


def test_cues_with_missed_trials_are_fitted_separately():
    model = tw.Model(tw.Gaussian("rt"), mean=tw.ByCue(tw.Normal(0.5, 0.2)), sd=tw.ByCue(tw.LogNormal(-2, 1)))
    rng = np.random.default_rng(0)
    times = rng.normal(np.resize([0.5, 0.6], 1200), 0.1)
    table = pd.DataFrame({"rt": np.where(times < 0.7, times, np.nan), "cue": np.resize(["a", "b"], 1200)})
    fit = tw.fit(tw.read(table, cue="cue"), {"model": model}, jobs=1)["1", "model"]
    assert fit.record.cues == ("a", "b")
    means = fit.parameters.set_index("parameter")["mean"]
    assert means[["mean[a]", "mean[b]", "sd[b]"]].tolist() == pytest.approx([0.5, 0.6, 0.1], abs=0.015)
    assert fit.free_energy == pytest.approx(fit.log_evidence, abs=2)
