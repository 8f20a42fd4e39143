import itertools

from trialwise.plots import predictive


def test_conditions_plot_each_statistic_at_numerically_sorted_levels(
    build_table, read_panels, assert_plotted
):
    table = build_table(
        condition=["size", "speed"], level=["10", "2"], measure=["rt"], statistic=["q10", "q90"]
    )
    panels = read_panels(predictive.plot_conditions(table, ""))
    for panel, condition in zip(panels, ["size", "speed"], strict=True):
        assert panel.axes.get_xlabel() == condition
        assert panel.x_tick_labels == ["2", "10"]
        for index, statistic in enumerate(["q10", "q90"]):
            rows = table[(table["condition"] == condition) & (table["statistic"] == statistic)][::-1]
            assert_plotted(panel.bars[index], [0, 1], rows["q05"], rows["q95"])
            assert_plotted(panel.lines[2 * index], [0, 1], rows["median"])
            assert_plotted(panel.lines[2 * index + 1], [0, 1], rows["observed"])
    assert [text.get_text() for text in panels[-1].axes.texts] == ["10%", "90%"]


def test_quantile_probability_plots_quantiles_against_proportions(
    build_table, read_panels, assert_plotted, read_legend
):
    levels, responses = ["hard", "easy"], ["correct", "error"]
    table = build_table(
        condition=["size"], level=levels, response=responses, statistic=["share", "q10", "q90"]
    )
    (panel,) = read_panels(predictive.plot_quantile_probability(table, ""))
    colours = read_legend(panel.axes.get_legend())
    for index, (level, response) in enumerate(itertools.product(levels, responses)):
        rows = table[(table["level"] == level) & (table["response"] == response)]
        x, y = rows.iloc[0], rows.iloc[1:]
        assert_plotted(panel.segments[2 * index], x["median"], y["q05"], x["median"], y["q95"])
        assert_plotted(panel.segments[2 * index + 1], x["q05"], y["median"], x["q95"], y["median"])
        assert_plotted(panel.lines[2 * index], x["median"], y["median"])
        assert_plotted(panel.lines[2 * index + 1], x["observed"], y["observed"])
        assert panel.axes.lines[2 * index + 1].get_color() == colours[level]


def test_conditional_accuracy_plots_accuracy_against_rt(build_table, read_panels, assert_plotted):
    table = build_table(condition=["size"], level=["hard", "easy"], bin=[1, 2, 3], measure=["rt", "upper"])
    table["median"] += table["bin"]
    (panel,) = read_panels(predictive.plot_conditional_accuracy(table, ""))
    assert panel.axes.get_ylabel() == "P(upper response)"
    for index, (_, rows) in enumerate(table.groupby("level", sort=False)):
        x, y = rows[::2], rows[1::2]
        assert_plotted(panel.bands[index], x["median"], y["q05"], y["q95"])
        assert_plotted(panel.lines[2 * index], x["median"], y["median"])
        assert_plotted(panel.lines[2 * index + 1], x["observed"], y["observed"])


def test_delta_plot_draws_differences_against_mean_quantiles(build_table, read_panels, assert_plotted):
    table = build_table(
        condition=["size"], level=["b - a"], statistic=["q10", "q90"], measure=["rt", "delta"]
    )
    table["median"] += table.index
    (panel,) = read_panels(predictive.plot_delta_function(table, ""))
    x, y = table[::2], table[1::2]
    assert_plotted(panel.bands[0], x["median"], y["q05"], y["q95"])
    assert_plotted(panel.lines[-1], x["observed"], y["observed"])


def test_series_are_plotted_in_trial_order(build_table, read_panels, assert_plotted):
    table = build_table(measure=["rt", "correct"], trial=[30, 20, 10])
    panels = read_panels(predictive.plot_series(table, ""))
    assert [panel.axes.get_ylabel() for panel in panels] == ["response time (s)", "accuracy"]
    for panel, (_, rows) in zip(panels, table.groupby("measure", sort=False), strict=True):
        rows = rows[::-1]
        assert_plotted(panel.bands[0], [10, 20, 30], rows["q05"], rows["q95"])
        assert_plotted(panel.lines[0], [10, 20, 30], rows["median"])
        assert_plotted(panel.lines[1], [10, 20, 30], rows["observed"])


def test_autocorrelation_plots_observed_values_over_the_null_band(build_table, read_panels, assert_plotted):
    lags = [1, 2, 4]
    table = build_table(measure=["rt", "correct"], lag=lags)
    panels = read_panels(predictive.plot_autocorrelation(table, ""))
    assert [panel.title for panel in panels] == ["response times", "accuracy"]
    for panel, (_, rows) in zip(panels, table.groupby("measure", sort=False), strict=True):
        assert_plotted(panel.bands[0], lags, rows["q05"], rows["q95"])
        assert_plotted(panel.segments[0], lags, 0, lags, rows["observed"])
        assert_plotted(panel.lines[0], lags, rows["observed"])
