"""Sensitivity of the evidence to the priors."""
