"""How a fit's reported series relate to each other, stored so that figures need no bound model."""

from trialwise.dynamics.core.expressions import TrialExpression
from trialwise.dynamics.learners.binding import LearnerOutputNode
from trialwise.models.binding import BoundModel


def describe_series_structure(bound: BoundModel) -> dict[str, dict | list]:
    """Return the fields of `FitSummary` whose names end in `_series`."""
    others = {name: node for name, node in bound.reported_expressions.items() if name not in bound.parameters}
    component_series = {
        parameter: [name for name, node in others.items() if _is_component(node, expression)]
        for parameter, expression in bound.parameters.items()
    }
    learner_series = {
        learner_name: {
            node.output: name
            for name, node in others.items()
            if isinstance(node, LearnerOutputNode) and node.learner is learner
        }
        for learner_name, learner in bound.learners.items()
    }
    state_series = {
        name: [f"{name}[{state}]" for state in range(path.space.state_count)]
        for name, path in bound.latent_paths.items()
        if path.space.state_count
    }
    return {
        "component_series": component_series,
        "learner_series": learner_series,
        "coefficient_series": [name for name in bound.components if name in bound.design_columns],
        "state_series": state_series,
    }


def _is_component(node: TrialExpression, parameter: TrialExpression) -> bool:
    """Whether `node` reads only unknowns that `parameter` reads, and is no learner's output."""
    reads_subset = node.statics <= parameter.statics and set(node.latent_paths) <= set(parameter.latent_paths)
    return reads_subset and not isinstance(node, LearnerOutputNode)
