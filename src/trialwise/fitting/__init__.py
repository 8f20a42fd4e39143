"""The fit task that every workflow runs, its settings, and the checks that precede it."""
