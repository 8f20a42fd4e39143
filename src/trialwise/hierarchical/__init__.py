"""Hierarchical inference: a population over the subjects' static parameters."""

from trialwise.kernel_cache import install_cache_locator

install_cache_locator()
