"""Amortized inference with networks trained on simulations, which requires no likelihood.

Only `objective`, `optimizer` and `training` import JAX. A trained network runs on NumPy.

The names of weights, of fixed arrays, of covariates and of the fields of `NetworkLayout` are part of the
stored format. In array shapes, "axis" indexes `NetworkLayout.axes` (the latent paths of all the models),
"static" indexes `NetworkLayout.statics`, and "series" indexes `NetworkLayout.series`.
"""
