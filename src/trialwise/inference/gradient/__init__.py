"""The integral over many static parameters, for a likelihood that has a cheap gradient."""
