"""The interfaces that transitions, predictors and learners share."""
