"""A separate constant for each cue."""

from dataclasses import dataclass

import pandas as pd

from trialwise.dynamics.core.binding_context import BindingContext
from trialwise.dynamics.core.expressions import IndexedStaticNode, TrialExpression
from trialwise.dynamics.core.static_parameters import CUE_COLUMN
from trialwise.dynamics.core.terms import Term
from trialwise.priors import Prior


@dataclass(frozen=True)
class ByCue(Term):
    """One constant for each cue, named `<parameter>[<cue>]`, or a single one if the trials have no cues.

    If all inferred parameters of a model are of this kind, each cue is fitted separately.

    Parameters
    ----------
    prior
        The prior of each constant.
    """

    prior: Prior

    def bind(self, scope: BindingContext) -> TrialExpression:
        if "cue" not in scope.trials:
            return scope.declare_static(scope.name, self.prior, scope.parameter.limits)
        codes, cues = pd.factorize(scope.trials.frame["cue"])
        cue_scopes = [scope.for_level(CUE_COLUMN, str(cue)) for cue in cues]
        nodes = [
            cue_scope.declare_static(cue_scope.name, self.prior, scope.parameter.limits)
            for cue_scope in cue_scopes
        ]
        return nodes[0] if len(nodes) == 1 else IndexedStaticNode(tuple(node.name for node in nodes), codes)
