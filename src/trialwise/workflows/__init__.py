"""The operations that users start: fit, simulate, train, validate and sensitivity."""
