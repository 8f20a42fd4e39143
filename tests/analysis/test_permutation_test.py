import numpy as np
import pandas as pd
import pytest
from scipy import special

import trialwise as tw
from trialwise.analysis import permutation_test
from trialwise.engines.options import InferenceOptions
from trialwise.engines.registry import run_inference
from trialwise.models.binding import bind_model

TRIAL_COUNT = 240
BLOCKS = np.arange(TRIAL_COUNT) // 30 % 2


def read_trials(y, **options):
    rng = np.random.default_rng(5)
    table = pd.DataFrame({"subject": "s", "y": y, "block": BLOCKS, "x": rng.normal(size=TRIAL_COUNT)})
    return tw.read(
        table.assign(onset=2.5 * np.arange(TRIAL_COUNT), day=np.arange(TRIAL_COUNT) // 120), **options
    )


def run_test(mean, trials, sd=1.0):
    bound, rng = bind_model(tw.Model(tw.Gaussian(), mean=mean, sd=sd), trials), np.random.default_rng(0)
    return permutation_test.run_permutation_test(bound, np.nan, np.nan, "auto", rng)


def sample_noise(seed=0):
    return np.random.default_rng(seed).normal(size=TRIAL_COUNT)


def test_random_walk_is_change_and_its_permutation_is_not():
    y = np.cumsum(0.2 * sample_noise(1)) + sample_noise()
    assert run_test(tw.RandomWalk(), read_trials(y)).changed
    assert not run_test(tw.RandomWalk(), read_trials(np.random.default_rng(0).permutation(y))).changed


def test_unordered_variability_raises_path_evidence_but_is_not_change():
    trials, rng = read_trials(2 * sample_noise()), np.random.default_rng(0)
    path_evidence, stationary_evidence = (
        run_inference(
            bind_model(tw.Model(tw.Gaussian(), mean=mean, sd=1.0), trials), InferenceOptions(draws=0), rng
        ).log_evidence
        for mean in (tw.JumpingWalk(), tw.Normal(0, 3))
    )
    assert path_evidence > stationary_evidence + 30
    assert not run_test(tw.JumpingWalk(), trials).changed


def test_blocked_condition_is_change_only_if_the_model_omits_it():
    # Blocks differ in their spread too, which the informed model can follow only with its path.
    trials = read_trials(3 * BLOCKS + sample_noise() * (1 + 2 * BLOCKS) / 2)
    assert run_test(tw.RandomWalk(), trials).changed
    assert not run_test(tw.Regression("C(block)"), trials, sd=tw.RandomWalk()).changed


@pytest.mark.parametrize(
    "mean", [tw.Practice(), tw.Regression("onset"), tw.Regression("trial"), tw.Binned("day")]
)
def test_a_trend_is_change(mean):
    assert run_test(mean, read_trials(np.linspace(2, -2, TRIAL_COUNT) + sample_noise())).changed


def test_a_model_that_ignores_order_needs_no_refit():
    assert run_test(
        tw.Regression("x + block"), read_trials(sample_noise())
    ) == permutation_test.PermutationTestResult(0, False, 0, 0)


@pytest.mark.parametrize("null_sd", [1, 4, 8])
def test_stopping_rule_has_low_false_positive_rate_and_high_power(null_sd):
    def run_stopping_rule(observed, permuted):
        for count in range(1, len(permuted) + 1):
            log_bayes_factor = observed - special.logsumexp(permuted[:count], b=1 / count)
            if (
                decision := permutation_test.apply_stopping_rule(
                    observed - permuted[:count], log_bayes_factor, 768
                )
            ) is not None:
                return decision
        raise AssertionError("undecided")

    # The log evidence of permutations is right-skewed.
    evidences = np.random.default_rng(0).gumbel(
        0, null_sd / 1.28, (600, 1 + permutation_test.MAX_PERMUTATIONS)
    )
    assert (
        np.mean([run_stopping_rule(observed, np.array(permuted)) for observed, *permuted in evidences]) < 0.02
    )
    assert (
        np.mean([run_stopping_rule(7 * null_sd + 3, np.array(permuted)) for _, *permuted in evidences[:100]])
        > 0.95
    )


def test_colour_data_show_change_only_in_their_recorded_order(shared):
    table = pd.read_csv(shared / "data" / "colour.csv").query("id == 1")[:300]
    for rows, expected in (table, True), (table.sample(frac=1, random_state=0), False):
        bound = bind_model(tw.preset("random-walk"), tw.read(rows, subject="id"))
        assert (
            permutation_test.run_permutation_test(
                bound, np.nan, np.nan, "auto", np.random.default_rng(0)
            ).changed
            == expected
        )


@pytest.mark.parametrize("permutation_count", [1, 4, 12])
def test_sampling_error_matches_the_spread_over_permutations(permutation_count):
    gains = np.random.default_rng(0).normal(0, 1.2, (2000, permutation_count))
    log_bayes_factors = np.log(permutation_count) - special.logsumexp(-gains, axis=1)
    errors = [permutation_test.estimate_sampling_error(row, 200) for row in gains]
    assert 0.9 < np.median(errors) / log_bayes_factors.std() < 1.5
