"""The preset `rl-softmax`, against quadrature over an independent Q-learner."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import trialwise as tw


def simulate_choices(seed, option_count, trial_count=150):
    rng = np.random.default_rng(seed)
    values = np.full(option_count, 0.5)
    records = []
    for _ in range(trial_count):
        choice = rng.choice(option_count, p=special.softmax(4 * values))
        reward = float(rng.random() < 0.25 + 0.5 * choice / (option_count - 1))
        values[choice] += 0.3 * (reward - values[choice])
        records.append((choice, reward))
    return pd.DataFrame(records, columns=["choice", "reward"])


def integrate_log_evidence(table, option_count, node_count=300):
    probabilities = (np.arange(node_count) + 0.5) / node_count
    rates = stats.beta(1, 2).ppf(probabilities)
    sensitivities = np.exp(stats.truncnorm(np.log(0.05) - 1, np.log(50) - 1, loc=1).ppf(probabilities))
    values = np.full((node_count, option_count), 0.5)
    log_likelihood = 0.0
    for choice, reward in table.itertuples(index=False):
        log_likelihood += special.log_softmax(sensitivities[:, None, None] * values, axis=-1)[..., choice]
        values[:, choice] += rates * (reward - values[:, choice])
    return special.logsumexp(log_likelihood) - 2 * np.log(node_count)


@pytest.mark.parametrize(("seed", "option_count", "reward"), [(0, 2, "reward"), (1, 3, "100 * reward - 50")])
def test_evidence_matches_quadrature_in_any_reward_unit(seed, option_count, reward):
    table = simulate_choices(seed, option_count)
    (evidence,) = tw.fit(tw.read(table, reward=reward), "rl-softmax", jobs=1).evidence["log_evidence"]
    assert evidence == pytest.approx(integrate_log_evidence(table, option_count), abs=0.15)
