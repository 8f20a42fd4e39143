"""The integral over static parameters, which every likelihood-based engine shares.

It runs over normal scores, where the prior is N(0, I) and nothing is bounded.
"""

from trialwise.kernel_cache import install_cache_locator

install_cache_locator()
