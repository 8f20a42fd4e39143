"""From files and frames to `Trials`. `trialwise.data.read` is the entry point."""
