import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.plots.paths import plot_paths

TRIAL = np.arange(1, 121)


@pytest.fixture(scope="module")
def table():
    table = tw.simulate("stationary", 1, 120).assign(subject=r"$\bad{$")
    return table.assign(block=np.repeat(["$a", "_b$", None], 40), constant="x", index=np.arange(120))


@pytest.fixture(scope="module")
def study(table):
    trials = tw.read(table, condition=["block", "constant", "index"])
    return tw.fit(trials, {"_trend": tw.Model(tw.Diffusion(), drift=tw.Regression("trial"), nondecision=0.2)})


def test_lines_and_band_are_the_estimates(study, table, read_panels, assert_plotted):
    (fit,) = study
    (panel,) = read_panels(fit.plot("drift", truth=table))
    drift = fit.trajectories.query("parameter == 'drift'")
    assert_plotted(panel.lines[0], TRIAL, drift["mean"])
    assert_plotted(panel.lines[1], TRIAL, table["drift"])
    assert_plotted(panel.bands[0], TRIAL, drift["q05"], drift["q95"])
    background = panel.axes.collections[0]
    assert [path.vertices[0, 0] for path in background.get_paths()] == [0.5, 40.5, 80.5]
    assert list(background.get_facecolor()[:, 3]) == [0.3, 0.3, 0]


def test_only_the_most_probable_model_has_a_band(build_fit, read_panels, assert_plotted, read_legend):
    trials = tw.read(pd.DataFrame({"y": np.sin(TRIAL)}))
    levels = (0.025, 0.05, 0.5, 0.95, 0.975)
    worse = build_fit(trials, {"mean": TRIAL / 100}, ("mean",), "worse", np.log(1), levels)
    best = build_fit(trials, {"mean": TRIAL / 10}, ("mean",), "best", np.log(3), levels)
    figure = plot_paths([worse, best])
    (panel,) = read_panels(figure)
    (band,) = panel.bands
    assert_plotted(band, TRIAL, TRIAL / 10 - 0.375, TRIAL / 10 + 0.575)
    assert_plotted(panel.lines[0], TRIAL, TRIAL / 100)
    assert_plotted(panel.lines[1], TRIAL, TRIAL / 10)
    colours = read_legend(figure.legends[0])
    assert list(colours) == ["worse (25%)", "best (75%)", "95% credible band"]
    assert [line.get_color() for line in panel.axes.lines] == list(colours.values())[:2]


def test_special_characters_and_any_level_count_are_rendered(study, read_panels, read_legend):
    figure = study.plot(study.subjects[0])
    labels = list(read_legend(figure.legends[0]))
    assert labels[:5] == ["_trend", "90% credible band", r"block: \$a", r"block: _b\$", "constant: x"]
    assert labels[-1] == "index: 100 to 119"
    assert read_panels(figure)[0].axes.get_ylabel() == "drift"


def test_slow_components_come_first_and_other_models_constants_are_omitted(read_panels):
    easy = np.arange(120) % 2
    fixed = {"threshold": 1.2, "nondecision": 0.15}
    table = tw.simulate("stationary", 1, 120, values={"drift": 0.3, **fixed})[["subject", "rt", "correct"]]
    table = table.assign(easy=easy, correct=np.where(easy, 1, table["correct"]))
    walk = tw.Model(tw.Diffusion(), drift=tw.RandomWalk(sigma=0.02), **fixed)
    worse = tw.preset("variability").replace(drift=-3.0, **fixed)
    study = tw.fit(table, {"best": tw.with_formulas(walk, "drift ~ easy"), "worse": worse}, accuracy=1)
    panels = {panel.axes.get_ylabel(): panel.axes for panel in read_panels(study.plot("1"))}
    assert list(panels)[:4] == ["drift[baseline]", "drift", "drift[regression]", "threshold"]
    best_names, worse_names = (
        set(study["1", name].summary.observation_parameter_names) for name in ("best", "worse")
    )
    assert worse_names - best_names
    assert (worse_names - best_names).isdisjoint(panels)
    assert [panels[name].lines[0].get_linestyle() for name in list(panels)[:2]] == ["-", "None"]


def test_an_unknown_path_error_lists_the_available_paths(study):
    with pytest.raises(tw.InputError, match="drift, threshold"):
        next(iter(study)).plot("drif")


@pytest.mark.parametrize(
    ("method", "columns"),
    [
        ("check_conditions", ["observed", "median"]),
        ("check_quantile_probability", ["observed", "median"]),
        ("check_conditional_accuracy", ["observed", "median"]),
        ("check_series", ["observed", "median"]),
        ("check_residuals", ["observed"]),
        ("path_means", ["mean"]),
        ("path_contrasts", ["mean"]),
    ],
)
def test_every_value_in_a_checks_table_is_plotted(study, method, columns, read_panels):
    (fit,) = study
    check = getattr(fit, method)(**({} if method in ("check_series", "check_residuals") else {"by": "index"}))
    plotted = np.concatenate([line.ravel() for panel in read_panels(check.plot()) for line in panel.lines])
    assert len(check.table) > 5
    assert np.isin(check.table[columns], plotted).all()


def test_learner_outputs_precede_constants_without_duplicates(read_panels):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"subject": 1, "choice": rng.integers(2, size=80), "points": rng.random(80)})
    study = tw.fit(tw.read(table, reward="points"), "rl-softmax", draws=20)
    names = [panel.axes.get_ylabel().replace("\n", "") for panel in read_panels(study.plot("1"))]
    assert names[-1] == "sensitivity"
    assert "learner.prediction_error" in names
    assert not any(name.startswith("learner.value[") for name in names)
