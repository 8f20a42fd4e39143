"""The published models on the colour data, against values computed without this package."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import trialwise as tw
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model

OWNERS = {"v": "drift", "a": "threshold", "tau": "nondecision"}


def get_parameter_name(column):
    setting, owner = column.split("_")
    return f"{OWNERS[owner]}.{setting}"


@pytest.fixture(scope="module")
def subjects(shared):
    return dict(tw.read(shared / "data" / "colour.csv", subject="id").by_subject())


def read_reference(reference_directory, name):
    return pd.read_csv(reference_directory / f"colour_{name}.csv", dtype={"subject": str})


def test_likelihoods_at_fixed_static_parameters(reference_directory, subjects):
    for _, row in read_reference(reference_directory, "likelihood").iterrows():
        model = tw.preset(row["model"], as_published=True)
        for column, value in row.filter(regex="^(sigma|jump|alpha)_").dropna().items():
            owner, setting = get_parameter_name(column).split(".")
            model = model.replace(**{owner: replace(model.parameters[owner], **{setting: value})})
        result = run_inference(
            bind_model(model, subjects[row["subject"]]), InferenceOptions(draws=0), np.random.default_rng(0)
        )
        assert result.log_evidence == pytest.approx(row["log_likelihood"], abs=0.3)


@pytest.mark.parametrize("subject_ids", ["1", pytest.param("1234567", marks=pytest.mark.slow)])
def test_evidence_and_static_parameters(reference_directory, subjects, subject_ids):
    statics, gaps, errors = (
        read_reference(reference_directory, "static").groupby(["subject", "model"]),
        [],
        [],
    )
    for subject, model, expected in read_reference(reference_directory, "evidence").itertuples(index=False):
        if subject in subject_ids:
            bound = bind_model(tw.preset(model, as_published=True), subjects[subject])
            result = run_inference(bound, InferenceOptions(), np.random.default_rng(1))
            gaps.append(abs(result.log_evidence - expected))
            for row in statics.get_group((subject, model)).itertuples():
                actual = result.sample.summarize_parameter(get_parameter_name(row.parameter), [0.5])[0]
                errors.append(abs(actual - row.mean) / row.sd)
    print(
        f"evidence: mean gap {np.mean(gaps):.2f}, worst {max(gaps):.2f}; statics: worst {max(errors):.2f} SD"
    )
    assert np.mean(gaps) < 0.4
    assert max(gaps) < 1.0
    # The reference means are up to 0.6 SD from those of converged grids (`sigma_a` of subject 1's random walk
    # is 0.082, not 0.073), and the means of 80 effective draws vary by 0.1 SD.
    assert np.sqrt(np.mean(np.square(errors))) < 0.35
    assert max(errors) < 0.85


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "model", "published"),
    [("A", "mixture", False), ("B", "regime", True), ("C", "random-walk", False), ("D", "levy", True)],
)
def test_seeds_and_finer_grids_move_the_evidence_by_about_its_error(shared, file, model, published):
    path = shared / "data" / "phase_transition" / f"dutilh_2010_subject_{file}.csv"
    bound = bind_model(tw.preset(model, as_published=published), tw.read(path, correct="accumulator == 1"))
    finer = run_inference(bound, InferenceOptions(accuracy=0.04, draws=0), np.random.default_rng(0))
    runs = [run_inference(bound, InferenceOptions(), np.random.default_rng(seed)) for seed in (1, 2, 3)]
    scores = [(run.log_evidence - finer.log_evidence) / np.hypot(run.error, finer.error) for run in runs]
    print(file, model, "errors", np.round([run.error for run in runs], 2), "in errors", np.round(scores, 1))
    assert max(run.error for run in (finer, *runs)) < 0.3
    assert np.abs(scores).max() < 3


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_mode_that_the_pilot_grid_cannot_resolve_is_found(shared, seed):
    # The pilot grid's only mode has a large step of non-decision time, and a log evidence of -68.
    path = shared / "data" / "phase_transition" / "dutilh_2010_subject_I.csv"
    study = tw.fit(tw.read(path, correct="accumulator == 1"), "random-walk", seed=seed, progress=False)
    fit = study[study.subjects[0], "random-walk"]
    assert fit.log_evidence > -56
    assert fit.posterior.sample.summarize_parameter("nondecision.sigma", [0.5])[0] < 0.01
