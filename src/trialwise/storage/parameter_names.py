"""Names for a study's tables, under which one name is one quantity in every subject."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from trialwise.results.record import FitRecord

# By subject, model and static parameter.
type QualifiedNames = dict[tuple[str, str, str], str]


def qualify_names(records: Iterable[FitRecord]) -> QualifiedNames:
    """Name the parameters whose reference points differ between subjects, as "drift.x at sd(x)=0.2"."""
    points: dict[tuple[str, str], dict[str, dict[str, Any]]] = defaultdict(dict)
    for record in records:
        for name, point in record.reference_points.items():
            points[record.model, name][record.subject] = point
    qualified = {}
    for (model, name), by_subject in points.items():
        labels = dict.fromkeys(label for point in by_subject.values() for label in point)
        differing = [
            label
            for label in labels
            if not _has_common_value([point[label] for point in by_subject.values() if label in point])
        ]
        for subject, point in by_subject.items():
            if parts := [
                f"{label}={_format_value(point[label][0])}" for label in differing if label in point
            ]:
                qualified[subject, model, name] = f"{name} at {', '.join(parts)}"
    return qualified


def _has_common_value(coordinates: list[Any]) -> bool:
    """Return whether one value lies within the tolerance of every (value, tolerance)."""
    if any(isinstance(value, str) for value, _ in coordinates):
        return len({value for value, _ in coordinates}) == 1
    lowest = max(value - tolerance for value, tolerance in coordinates)
    return lowest <= min(value + tolerance for value, tolerance in coordinates)


def _format_value(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.6g}"
