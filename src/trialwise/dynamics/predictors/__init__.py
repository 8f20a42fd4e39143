"""Predictors: terms that are computed from the data."""
