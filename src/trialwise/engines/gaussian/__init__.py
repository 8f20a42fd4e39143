"""The engine for any number of paths with normal steps: a Gaussian approximation, corrected by sampling."""
