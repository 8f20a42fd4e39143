"""Placing nodes on a latent path's range, for the grid and for the particle engine's guide."""

from trialwise.kernel_cache import install_cache_locator

install_cache_locator()
