"""A GLM-HMM of three states on mouse 1 of mice.csv, compared with dynamax.

    python benchmarks/hmm.py DATA_DIRECTORY [--peer-python PYTHON] [--starts N]

The peer runs in a separate environment: that of --peer-python, or else one that uv creates. It maximises the
likelihood of the trials as one sequence, by EM from each of several starts. trialwise computes the posterior,
the state probabilities and the evidence. Times are CPU seconds. The two likelihoods are compared at the
peer's best parameters.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
from timing import SINGLE_THREAD_ENVIRONMENT, build_peer_command, time_call

STATE_COUNT = 3
EM_ITERATIONS = 200  # dynamax's default of 50 stops far from a maximum


def read_mouse(data_directory: str) -> tuple[pd.DataFrame, list[str]]:
    """Return the trials of mouse 1, and the names of the nine inputs."""
    table = pd.read_csv(Path(data_directory, "mice.csv")).query("mouse == 1")
    return table, list(table.columns[3:])


def measure_peer(data_directory: str, start_count: int) -> dict:
    import jax
    from dynamax.hidden_markov_model import LogisticRegressionHMM

    table, inputs = read_mouse(data_directory)
    choices, covariates = jax.numpy.array(table["choice"]), jax.numpy.array(table[inputs].to_numpy())
    model = LogisticRegressionHMM(STATE_COUNT, len(inputs))

    def fit_start(seed: int) -> tuple[float, object]:
        start, properties = model.initialize(jax.random.key(seed), emission_weights=draw_weights(seed))
        fitted, _ = model.fit_em(start, properties, choices, covariates, EM_ITERATIONS, verbose=False)
        return float(model.marginal_log_prob(fitted, choices, covariates)), fitted

    def draw_weights(seed: int) -> object:
        return jax.numpy.array(np.random.default_rng(seed).normal(0, 0.5, (STATE_COUNT, len(inputs))))

    runs = [time_call(fit_start, seed) for seed in range(start_count)]
    maximum, best = max(
        (result for result, _ in runs), key=lambda result: np.nan_to_num(result[0], nan=-np.inf)
    )
    # trialwise starts from equal probabilities.
    best = best._replace(initial=best.initial._replace(probs=jax.numpy.full(STATE_COUNT, 1 / STATE_COUNT)))
    return {
        "seconds": [seconds for _, seconds in runs],
        "maximum": maximum,
        "log_likelihood": float(model.marginal_log_prob(best, choices, covariates)),
        "matrix": best.transitions.transition_matrix.tolist(),
        "weights": np.column_stack([best.emissions.biases, best.emissions.weights]).tolist(),
    }


def compute_log_likelihood(table: pd.DataFrame, inputs: list[str], matrix: list, weights: list) -> float:
    """Return trialwise's log likelihood of `table` as one sequence, at the given parameters."""
    import trialwise as tw
    from trialwise.engines.hmm.likelihood import HiddenMarkovLikelihood
    from trialwise.models.binding import bind_model

    states = tw.HiddenStates(STATE_COUNT, session_jump=0).values(tw.Normal(0, 2))
    model = tw.Model(tw.Logistic(), log_odds=tw.Regression(" + ".join(inputs), coefficients=states))
    bound = bind_model(model, tw.read(table, subject="mouse", session="session", choice="choice"))
    values = {}
    for state, row in enumerate(matrix):
        first, second = (other for other in range(STATE_COUNT) if other != state)
        values[f"state[{state}].leave"] = row[first] + row[second]
        values[f"state[{state}].to_{first}"] = row[first] / (row[first] + row[second])
        names = [f"log_odds[state {state}].{name}" for name in ("Intercept", *inputs)]
        values.update(zip(names, weights[state], strict=True))
    scores = np.array([[prior.score(values[name]) for name, prior in bound.priors.items()]])
    return float(HiddenMarkovLikelihood(bound).compute_pointwise_log_likelihood(scores).sum())


def compare_with_peer(peer_command: list[str], data_directory: str, start_count: int) -> None:
    import trialwise as tw

    command = [*peer_command, __file__, data_directory, "--as-peer", "--starts", str(start_count)]
    peer = json.loads(
        subprocess.check_output(command, env=SINGLE_THREAD_ENVIRONMENT, text=True).splitlines()[-1]
    )
    print(
        f"dynamax: {start_count} starts in {sum(peer['seconds']):.1f} s, with a median of "
        f"{np.median(peer['seconds']):.1f} s and a maximum log likelihood of {peer['maximum']:.1f}."
    )
    table, inputs = read_mouse(data_directory)
    log_likelihood = compute_log_likelihood(table, inputs, peer["matrix"], peer["weights"])
    print(
        f"At its best parameters: {peer['log_likelihood']:.3f} by dynamax, {log_likelihood:.3f} by trialwise."
    )
    model = tw.with_formulas(tw.preset(f"glm-hmm-{STATE_COUNT}"), f"log_odds ~ {' + '.join(inputs)}")
    trials = tw.read(table, subject="mouse", session="session", choice="choice")
    tw.fit(trials.take(np.arange(50)), model, accuracy=10, jobs=1, progress=False)  # loads the kernels
    for seed in (1, 2):
        study, seconds = time_call(tw.fit, trials, model, seed=seed, jobs=1, progress=False)
        (fit,) = study
        print(
            f"trialwise: log evidence {fit.log_evidence:.2f} (error {fit.posterior.error:.2f}) "
            f"in {seconds:.1f} s, {seconds / sum(peer['seconds']):.0%} of the time of dynamax."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", help="the directory of mice.csv")
    parser.add_argument("--peer-python", help="a Python that has dynamax")
    parser.add_argument("--starts", type=int, default=20, help="the peer's number of starts")
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_peer:
        print(json.dumps(measure_peer(options.data_directory, options.starts)))
    else:
        peer_command = build_peer_command(options.peer_python, "dynamax", "scipy", "pandas")
        compare_with_peer(peer_command, options.data_directory, options.starts)


if __name__ == "__main__":
    main()
