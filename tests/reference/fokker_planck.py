"""First-passage densities from the Fokker-Planck equation, which shares no formula with the package.

The bounds are mapped to -1/2 and 1/2. Two Crank-Nicolson solutions are extrapolated to a step of 0.
"""

import numpy as np
from scipy import integrate, linalg, special

ONE_SIDED_SLOPE = np.array([48, -36, 16, -3]) / 12
# The solution starts as a normal density, when the nearer bound is this many variances away.
START_VARIANCES = 100


def describe_process(name, values, congruency):
    """Return the drift and the separation of the bounds, as functions of time."""

    def compute_drift(time):
        if name == "dmc":
            scaled = time / values["decay"]
            pulse = values["amplitude"] / values["decay"] * (1 - scaled) * np.exp(1 - scaled)
            return values["drift"] + congruency * pulse
        if name == "spotlight":
            width = np.maximum(values["width"] - values["rate"] * time, 0.001)
            on_target = 2 * special.ndtr(0.5 / width) - 1
            return values["strength"] * (on_target + congruency * (1 - on_target))
        return values["drift"] + 0 * time

    def compute_separation(time):
        decline = values.get("collapse_rate", 0.0) * time
        return values["threshold"] * (1 - decline if name == "linear" else np.exp(-decline))

    return compute_drift, compute_separation


def find_end_time(compute_drift, compute_separation):
    """Return a time by which the survival probability has fallen by about 15 nats."""
    times = np.geomspace(1e-4, 200, 3000)
    with np.errstate(divide="ignore", over="ignore"):
        separations = np.maximum(compute_separation(times), 0)
        decay = integrate.cumulative_trapezoid(0.5 * (np.pi / separations) ** 2, times, initial=0)
    distances = np.abs(integrate.cumulative_trapezoid(compute_drift(times), times, initial=0))
    decay += 0.5 * np.maximum(distances - separations[0], 0) ** 2 / times
    return times[np.argmax(decay > 15) - 1]


def solve_densities(compute_drift, compute_separation, bias, end_time, step_count=600, cell_count=600):
    """Return times up to `end_time`, and the (lower or upper, time) densities."""
    arguments = compute_drift, compute_separation, bias, end_time
    times, coarse = _run_crank_nicolson(*arguments, cell_count, step_count)
    _, fine = _run_crank_nicolson(*arguments, 2 * cell_count, 2 * step_count)
    return times, (4 * fine[:, ::2] - coarse) / 3


def _run_crank_nicolson(compute_drift, compute_separation, bias, end_time, cell_count, step_count):
    threshold = compute_separation(0.0)
    distance = threshold * min(bias, 1 - bias)
    start_time = min(
        distance**2 / START_VARIANCES, 0.2 * distance / (abs(compute_drift(0.0)) + 1), end_time / 20
    )
    fractions = np.linspace(0, 1, step_count + 1)
    # The steps are geometric at first, and shorter again at the end, where collapsing bounds are close.
    times = start_time * (end_time / start_time) ** (fractions * (1.7 - 0.7 * fractions))
    separations = compute_separation(times)
    spacing = 1 / cell_count
    positions = np.arange(1, cell_count) * spacing - 0.5
    mean = threshold * (bias - 0.5) + integrate.quad(compute_drift, 0, start_time)[0]
    density = np.exp(-0.5 * (positions * separations[0] - mean) ** 2 / start_time)
    density *= separations[0] / np.sqrt(2 * np.pi * start_time)
    fluxes = np.zeros((2, len(times)))
    for k, step in enumerate(np.diff(times), start=1):
        middle = times[k] - step / 2
        separation = compute_separation(middle)
        velocity = (
            compute_drift(middle) - positions * (separations[k] - separations[k - 1]) / step
        ) / separation
        diffusion, advection = step / (2 * separation * spacing) ** 2, step * velocity / (4 * spacing)
        bands = np.array(
            [advection - diffusion, np.full(len(positions), 1 + 2 * diffusion), -advection - diffusion]
        )
        density = 2 * linalg.solve_banded((1, 1), bands, density, check_finite=False) - density
        fluxes[:, k] = ONE_SIDED_SLOPE @ density[:4], ONE_SIDED_SLOPE @ density[:-5:-1]
    return times, fluxes / (2 * spacing * separations**2)
