"""Inference: an integral over paths inside an integral over static parameters."""

from trialwise.kernel_cache import install_cache_locator

install_cache_locator()
