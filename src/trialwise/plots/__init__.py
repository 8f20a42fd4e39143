"""Matplotlib figures of fits, checks and validations."""

import logging

# Without a handler, Python prints Matplotlib's warnings about its font cache and cache directory.
logging.getLogger("matplotlib").addHandler(logging.NullHandler())
