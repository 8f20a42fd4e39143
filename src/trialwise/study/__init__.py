"""The result objects that users hold: Study, Fit, Check, Forecast and Validation.

`StoredFit` and `StoredStudy` read from `storage`. The checks, outputs and text summary build on those two,
and `Fit` and `Study` add them as methods.
"""
