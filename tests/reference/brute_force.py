"""Simulate two small data sets and compute their reference values, without importing trialwise.

    python tests/reference/brute_force.py    # rewrites simulated_*.csv

The models are the presets with `as_published=True`.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

DIRECTORY = Path(__file__).parent
PARTICLE_COUNT = 100_000
RUN_COUNT = 5
BOUNDS = {"drift": (0, 8), "threshold": (0.2, 6), "nondecision": (0, 4)}
START_MEAN_AND_SD = {"drift": (2, 2), "threshold": (2, 1.5), "nondecision": (0.3, 1)}
# The prior of each static parameter, and its value in the likelihoods at fixed static parameters.
STATICS = {
    "drift.sigma": (stats.halfnorm(scale=0.1), 0.4),
    "threshold.sigma": (stats.halfnorm(scale=0.1), 0.08),
    "nondecision.sigma": (stats.halfnorm(scale=0.01), 0.02),
    "drift.jump": (stats.uniform(0, 0.2), 0.1),
    "threshold.jump": (stats.uniform(0, 0.1), 0.05),
    "drift.alpha": (stats.beta(1.5, 1.5, loc=1), 1.2),
    "threshold.alpha": (stats.beta(2.5, 1.5, loc=1), 1.5),
}
MODEL_SETTINGS = {
    "random-walk": ["sigma"],
    "mixture": ["sigma", "jump"],
    "levy": ["sigma", "alpha"],
    "regime": ["jump"],
}


def simulate_diffusion_trials(rng, time_step=1e-4):
    """Return 40 trials by Euler steps. The drift falls and the threshold rises after trial 20."""
    rows = []
    for drift, threshold in [(3.0, 1.0)] * 20 + [(1.2, 1.6)] * 20:
        evidence = np.cumsum(rng.normal(drift * time_step, np.sqrt(time_step), 100_000))
        exit_step = np.argmax(np.abs(evidence) > threshold / 2)
        rows.append((0.3 + (exit_step + rng.random()) * time_step, int(evidence[exit_step] > 0)))
    return pd.DataFrame(rows, columns=["rt", "correct"]).round(6)


def compute_diffusion_density(rt, correct, drift, threshold, nondecision):
    """Return the first-passage density of a diffusion that starts midway between its bounds."""
    decision_time = np.maximum(rt - nondecision, 1e-9)
    scaled_time = decision_time / threshold**2
    k = np.arange(3)[:, None]
    short_series = ((-1) ** k * (k + 0.5) * np.exp(-((k + 0.5) ** 2) / (2 * scaled_time))).sum(axis=0)
    short_series /= np.sqrt(2 * np.pi * scaled_time**3)
    long_series = np.pi * np.exp(-(np.pi**2) * scaled_time / 2)
    series = np.where(scaled_time < 0.4, short_series, long_series)
    tilt = np.exp((correct - 0.5) * drift * threshold - drift**2 * decision_time / 2)
    return tilt * series / threshold**2


def sample_stable(alpha, rng):
    """Return symmetric stable variates of scale 1 (Chambers, Mallows and Stuck 1976)."""
    angle = rng.uniform(-np.pi / 2, np.pi / 2, len(alpha))
    ratio = np.cos((1 - alpha) * angle) / rng.exponential(size=len(alpha))
    return np.sin(alpha * angle) / np.cos(angle) ** (1 / alpha) * ratio ** (1 / alpha - 1)


def propagate_path(name, particles, rng):
    """Return the next values of the path `name`. Its static parameters determine the transition."""
    values = particles[name]
    if f"{name}.alpha" in particles:
        steps = sample_stable(particles[f"{name}.alpha"], rng) / np.sqrt(2)
    else:
        steps = rng.standard_normal(PARTICLE_COUNT)
    values = np.clip(values + particles.get(f"{name}.sigma", 0) * steps, *BOUNDS[name])
    jumped = rng.random(PARTICLE_COUNT) < particles.get(f"{name}.jump", 0)
    values[jumped] = rng.uniform(*BOUNDS[name], jumped.sum())
    return values


def run_bootstrap_filter(trials, statics, rng):
    """Return the log marginal likelihood and the final particles. `statics` has a value for each particle."""
    particles = dict(statics)
    for name, (mean, sd) in START_MEAN_AND_SD.items():
        low, high = special.ndtr((np.array(BOUNDS[name]) - mean) / sd)
        particles[name] = mean + sd * special.ndtri(rng.uniform(low, high, PARTICLE_COUNT))
    log_likelihood = 0.0
    for index, (rt, correct) in enumerate(trials.to_numpy()):
        if index > 0:
            particles |= {name: propagate_path(name, particles, rng) for name in BOUNDS}
        weights = compute_diffusion_density(rt, correct, *(particles[name] for name in BOUNDS))
        log_likelihood += np.log(weights.mean())
        positions = (rng.random() + np.arange(PARTICLE_COUNT)) / PARTICLE_COUNT
        ancestors = np.searchsorted(np.cumsum(weights) / weights.sum(), positions)
        particles = {name: values[ancestors] for name, values in particles.items()}
    return log_likelihood, particles


def compute_diffusion_references(trials, model, rng):
    """Yield (quantity, value, standard error, posterior SD) from `RUN_COUNT` independent filters."""
    names = [f"{path}.{setting}" for path in ("drift", "threshold") for setting in MODEL_SETTINGS[model]]
    names.append("nondecision.sigma")
    fixed = {name: np.full(PARTICLE_COUNT, STATICS[name][1]) for name in names}
    means, sds = [], []
    for _ in range(RUN_COUNT):
        log_likelihood, _ = run_bootstrap_filter(trials, fixed, rng)
        from_prior = {name: STATICS[name][0].rvs(PARTICLE_COUNT, random_state=rng) for name in names}
        log_evidence, particles = run_bootstrap_filter(trials, from_prior, rng)
        posterior = pd.DataFrame(particles)
        means.append({"log_likelihood": log_likelihood, "log_evidence": log_evidence, **posterior.mean()})
        sds.append(posterior.std())
    means, sds = pd.DataFrame(means), pd.DataFrame(sds).mean()
    for quantity, values in means.items():
        yield quantity, values.mean(), values.sem(), sds.get(quantity)


def compute_prediction_errors(stimuli, omega, is_dynamic):
    """Return the absolute prediction errors of an observer who sees the stimuli without noise."""
    mean = 0.0
    variance = 1.0 if is_dynamic else omega
    errors = []
    for stimulus in stimuli:
        errors.append(abs(stimulus - special.expit(mean)))
        if is_dynamic:
            variance += omega
        mean = optimize.brentq(
            lambda m, m0, v, x: m - m0 - v * (x - special.expit(m)),
            mean - variance - 1,
            mean + variance + 1,
            args=(mean, variance, stimulus),
        )
        variance = 1 / (1 / variance + special.expit(mean) * special.expit(-mean))
    return np.array(errors)


def simulate_observer_trials(rng):
    """Return 80 correct trials of a dynamic observer with omega 0.4, time cost 0.03 and sensitivity 5."""
    stimuli = rng.binomial(1, np.repeat([0.9, 0.1, 0.7, 0.3], 20))
    times = np.log(compute_prediction_errors(stimuli, 0.4, is_dynamic=True) / (0.03 / 10)) / 10
    return pd.DataFrame({"rt": rng.normal(times, 0.06).round(6), "correct": 1, "stimulus": stimuli})


def compute_observer_evidence(trials, is_dynamic, node_count):
    """Return the log evidence by quadrature over log omega, log rho and log sensitivity.

    rho is time_cost / (2 sensitivity). The noise precision, which has a Gamma prior, is integrated exactly.
    """
    shape, rate = 0.001, 1e-6
    rt = trials["rt"].to_numpy()
    omega_prior = stats.norm(-1 if is_dynamic else 0, 2)
    log_omegas, omega_step = np.linspace(*omega_prior.interval(1 - 1e-7), node_count, retstep=True)
    log_rhos, rho_step = np.linspace(-20, 2, 2 * node_count, retstep=True)
    log_gammas, gamma_step = np.linspace(-2, 5, 10 * node_count, retstep=True)
    time_factors = 1 / (2 * np.exp(log_gammas))
    log_costs = log_rhos[:, None] - np.log(time_factors)
    log_prior = stats.norm.logpdf(log_costs, -3, 2) + stats.norm.logpdf(log_gammas, 1.5, 1)
    posterior_shape = shape + len(rt) / 2
    log_integrals = []
    for log_omega in log_omegas:
        errors = compute_prediction_errors(trials["stimulus"], np.exp(log_omega), is_dynamic)
        unscaled = np.log(np.maximum(errors / np.exp(log_rhos)[:, None], 1))
        squares = rt @ rt - 2 * np.outer(unscaled @ rt, time_factors)
        squares += np.outer((unscaled**2).sum(axis=1), time_factors**2)
        log_integrals.append(special.logsumexp(log_prior - posterior_shape * np.log(rate + squares / 2)))
    constant = shape * np.log(rate) + special.gammaln(posterior_shape) - special.gammaln(shape)
    constant += np.log(omega_step * rho_step * gamma_step) - len(rt) / 2 * np.log(2 * np.pi)
    return constant + special.logsumexp(log_integrals + omega_prior.logpdf(log_omegas))


def main():
    rng = np.random.default_rng(0)
    diffusion_trials = simulate_diffusion_trials(rng)
    observer_trials = simulate_observer_trials(rng)
    diffusion_trials.to_csv(DIRECTORY / "simulated_diffusion.csv", index=False)
    observer_trials.to_csv(DIRECTORY / "simulated_observer.csv", index=False)
    rows = [
        (model, *row)
        for model in MODEL_SETTINGS
        for row in compute_diffusion_references(diffusion_trials, model, rng)
    ]
    for model, is_dynamic in {"observer-static": False, "observer-dynamic": True}.items():
        coarse, fine = (compute_observer_evidence(observer_trials, is_dynamic, count) for count in (80, 120))
        rows.append((model, "log_evidence", fine, abs(fine - coarse), None))
    table = pd.DataFrame(rows, columns=["model", "quantity", "value", "error", "sd"])
    table.to_csv(DIRECTORY / "simulated_values.csv", index=False, float_format="%.4f")


if __name__ == "__main__":
    main()
