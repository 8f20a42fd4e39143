"""How parameters change over trials: transitions and predictors."""

from trialwise.kernel_cache import install_cache_locator

install_cache_locator()
