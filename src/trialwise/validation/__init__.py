"""Simulation-based checks of inference: recovery, calibration and network evaluation."""
