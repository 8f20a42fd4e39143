"""Observation models: how one trial's parameters give its response."""

from trialwise.kernel_cache import install_cache_locator

install_cache_locator()
