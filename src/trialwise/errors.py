"""The errors that users can act on."""


class InputError(ValueError):
    """Data, a model or an option that cannot be used. The message names the cause and the fix."""


class FitError(RuntimeError):
    """One model could not be fitted to one subject."""


class MissingColumnError(InputError):
    """A name that is no column of the data."""


class ImpossibleDataError(FitError):
    """No value of the parameters that was tried gives the data a positive likelihood.

    Its arguments, if any, are sentences that locate the cause.
    """

    def __str__(self) -> str:
        parts = ["The data are impossible under this model's priors.", *self.args]
        return " ".join([*filter(None, parts), "Allow lapses, or widen the priors."])


class FailedFitWarning(UserWarning):
    """Some fits failed, and the result contains the others."""


class FailedCheckWarning(UserWarning):
    """A check failed for some subjects, and the result contains the others."""
