"""Races between accumulators."""
