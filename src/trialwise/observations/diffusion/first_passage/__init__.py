"""First-passage times between bounds, and under drifts, that vary within a trial."""
