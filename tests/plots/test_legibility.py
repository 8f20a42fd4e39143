"""Labels, fonts and intervals stay legible on awkward data."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialwise.plots import fonts, predictive, trajectory_summaries
from trialwise.plots.sheet import MAX_OVERLAID_BANDS, Sheet
from trialwise.plots.style import encode_png, escape_label


def render_without_missing_glyphs(title):
    figure = Sheet(title, 1, 1).figure
    with warnings.catch_warnings(action="error"):
        encode_png(figure)
    return figure.texts[0]


@given(st.text("ab ._", max_size=80), st.integers(2, 30), st.integers(1, 3))
def test_label_fits_its_lines(text, max_length, max_lines):
    lines = escape_label(text, max_length, max_lines).split("\n")
    assert len(lines) <= max_lines and max(map(len, lines)) <= max_length


def test_long_labels_wrap_and_keep_their_distinct_ends():
    assert escape_label("learner.prediction_error", 22, 2) == "learner.prediction_\nerror"
    assert escape_label("participant_number_017", 10) == "parti…_017"


def test_characters_missing_from_the_default_font_use_another_installed_font():
    # The STIX fonts that come with Matplotlib have this character, and DejaVu Sans does not.
    text = render_without_missing_glyphs("ᶁ")
    assert text.get_text() == "ᶁ" and len(text.get_fontfamily()) == 2


def test_characters_without_any_font_are_romanised(monkeypatch):
    monkeypatch.setattr(fonts, "find_fallback_family", lambda character: "" if character < "\u0100" else None)
    assert render_without_missing_glyphs("José 김민수").get_text() == "José GimMinSu"


def test_wide_interval_does_not_flatten_the_quantile_probability_plot(build_table):
    table = build_table(
        condition=["all"], level=["all"], response=["error"], statistic=["share", "q10", "q90"]
    )
    table[["observed", "median", "q05", "q95"]] = [
        [0.1, 0.1, 0, 0.2],
        [0.4, 0.4, 0.3, 0.5],
        [0.8, 0.9, 0.5, 30],
    ]
    low, high = predictive.plot_quantile_probability(table, "").axes[0].get_ylim()
    assert low < 0.4 and 0.9 < high < 1.2


@pytest.mark.parametrize("event_count", [4, 6, 12])
def test_many_events_are_divided_among_panels(build_table, read_panels, event_count):
    table = build_table(parameter=["drift"], event=[f"e{k}" for k in range(event_count)], offset=[-1, 0, 1])
    band_counts = [len(panel.bands) for panel in read_panels(trajectory_summaries.plot_events(table, ""))]
    assert np.sum(band_counts) == event_count and max(band_counts) <= MAX_OVERLAID_BANDS
