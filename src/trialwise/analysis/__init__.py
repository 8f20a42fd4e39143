"""Analyses of completed fits: group comparison, predictive checks, trajectories and flags."""
