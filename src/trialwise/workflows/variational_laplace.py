"""`variational_laplace`: the Gaussian approximation and its free energy, without the integration."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from trialwise.analysis.data_flags import validate_row_order
from trialwise.data.trials import Trials
from trialwise.engines.laplace.variational import fit_variational_posterior
from trialwise.errors import InputError
from trialwise.models.binding import bind_model
from trialwise.models.likelihood_blocks import find_likelihood_blocks
from trialwise.models.model import Model
from trialwise.models.recording import annotate_recording
from trialwise.models.resolution import resolve_models
from trialwise.priors import LogNormal, Normal

_FINITE_DIFFERENCE_STEPS = np.array([-1e-4, 1e-4])  # of a central difference, in normal scores


@dataclass(frozen=True)
class VariationalFit:
    """A normal approximation of the posterior, on the scale on which each prior is normal.

    Attributes
    ----------
    free_energy : float
        The approximate log evidence, in nats.
    mean : pandas.Series
        Of the parameter under a normal prior, of its logarithm under a log-normal one, and of its normal
        score under any other. Coefficients with a correlated prior are on the link's scale. The noise SD
        is not included.
    covariance : pandas.DataFrame
        On the same scales as `mean`.
    medians : pandas.Series
        In the parameters' own units.
    precision : dict of str to tuple
        The (shape, rate) of the Gamma posterior of 1 / sd^2, for each unknown noise SD.
    """

    free_energy: float
    mean: pd.Series
    covariance: pd.DataFrame
    medians: pd.Series
    precision: dict[str, tuple[float, float]]

    @property
    def correlations(self) -> pd.DataFrame:
        """The posterior correlations, on the scales of `mean`."""
        sd = np.sqrt(np.diag(self.covariance))
        return self.covariance / np.outer(sd, sd)


def variational_laplace(
    trials: Trials | Any, model: Model | str, *, as_published: bool = False, time_scale: float | None = None
) -> VariationalFit:
    """Invert one model with Gaussian residuals for one subject, in milliseconds.

    The free energy only approximates the log evidence. `fit` starts from this mode and integrates.

    Parameters
    ----------
    trials : Trials, path or DataFrame
        One subject's trials.
    model : Model or str
        A model, a preset's name or "file.py:name".
    as_published, time_scale
        As for `fit`.

    Returns
    -------
    VariationalFit
    """
    if not isinstance(trials, Trials):
        from trialwise.data.read import read

        trials = read(trials)
    if len(trials.subjects) > 1:
        raise InputError(
            f"variational_laplace takes one subject, and the data have {len(trials.subjects)}. "
            "Loop over trials.by_subject(), or use fit."
        )
    (resolved_model,) = resolve_models([model], as_published).values()
    bound = bind_model(
        resolved_model, annotate_recording(trials, [] if as_published else [resolved_model]), time_scale
    )
    validate_row_order(bound)
    blocks = list(find_likelihood_blocks(bound).values()) or [bound]
    block_fits = [fit_variational_posterior(block) for block in blocks]
    names = [name for block_fit in block_fits for name in block_fit.names]
    priors = [bound.priors[name] for name in names]
    scores = np.concatenate([block_fit.mean for block_fit in block_fits])
    prior_moments = [
        (prior.mean, prior.sd) if isinstance(prior, Normal | LogNormal) else (0.0, 1.0) for prior in priors
    ]
    location, scale = np.reshape(prior_moments, (-1, 2)).T
    covariance = linalg.block_diag(*(block_fit.covariance for block_fit in block_fits)) * np.outer(
        scale, scale
    )
    medians = bound.compute_parameters(
        {
            name: prior.from_score(scores[[k]])
            for k, (name, prior) in enumerate(zip(names, priors, strict=True))
        }
    )
    mean = location + scale * scores
    jacobian = np.eye(len(names))
    for transform in bound.transforms:
        # Correlated coefficients are on their own scale; an intercept's prior is linearised at the mean.
        indices = [names.index(name) for name in transform.names]
        slopes = [
            np.ptp(priors[k].from_score(scores[k] + _FINITE_DIFFERENCE_STEPS))
            / np.ptp(_FINITE_DIFFERENCE_STEPS)
            / scale[k]
            for k in indices
        ]
        jacobian[np.ix_(indices, indices)] = transform.matrix * slopes
        mean[indices] = [medians[name].item() for name in transform.names]
    covariance = jacobian @ covariance @ jacobian.T
    return VariationalFit(
        sum(block_fit.free_energy for block_fit in block_fits),
        pd.Series(mean, names),
        pd.DataFrame(covariance, names, names),
        pd.Series([medians[name].item() for name in names], names),
        {
            name: block_fit.noise.gamma_parameters
            for block, block_fit in zip(blocks, block_fits, strict=True)
            for name in block.priors.keys() - set(block_fit.names)
        },
    )
