"""Contract checks for observation models, transitions and learners, built-in or user-defined."""

from trialwise.conformance.suite import ConformanceError, check, example_trials

__all__ = ["ConformanceError", "check", "example_trials"]
