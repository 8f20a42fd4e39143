"""Backgrounds that show the level of a condition on each trial."""

from dataclasses import dataclass

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from trialwise.arrays import Array
from trialwise.data.levels import encode_levels
from trialwise.data.trials import Trials
from trialwise.plots.style import escape_label

# Two levels leave the hues to the models. More greys cannot be told apart, so more levels take Paul Tol's
# light palette, which is distinguishable under the common colour vision deficiencies.
BINARY_SHADES = ("#ffffff", "#bbbbbb")
CONDITION_SHADES = ("#ffffff", "#77AADD", "#EEDD88", "#EE8866", "#44BB99", "#FFAABB")
LEGEND_LABEL_LENGTH = 27
_EDGE_COLOUR = "#888888"


@dataclass(frozen=True)
class ConditionShading:
    """The runs of consecutive trials that have the same level of one condition.

    Attributes
    ----------
    spans : Array, shape (run, 2)
        The start and end of each run, in trial numbers.
    shades : list of str
        The colour of each run; "none" where the level is missing.
    legend_handles : list of Artist
    """

    spans: Array
    shades: list[str]
    legend_handles: list[Artist]

    @staticmethod
    def from_trials(trials: Trials, condition: str) -> ConditionShading:
        """Shade the column `condition`. With more levels than shades, adjacent levels have one shade."""
        codes, labels = encode_levels(trials.table[condition], use_category_order=True)
        if len(labels) > len(CONDITION_SHADES):
            groups = np.array_split(np.arange(len(labels)), len(CONDITION_SHADES))
            labels = [" to ".join(dict.fromkeys([labels[group[0]], labels[group[-1]]])) for group in groups]
            codes = np.where(codes < 0, -1, np.searchsorted([group[-1] for group in groups], codes))
        palette = BINARY_SHADES if len(labels) <= len(BINARY_SHADES) else CONDITION_SHADES
        run_starts = np.flatnonzero(np.diff(codes, prepend=-2))  # -1 is the code of a missing level
        edges = np.append(trials["trial"][run_starts], trials["trial"][-1] + 1) - 0.5
        return ConditionShading(
            spans=np.column_stack([edges[:-1], edges[1:]]),
            shades=[palette[code] if code >= 0 else "none" for code in codes[run_starts]],
            legend_handles=[
                Patch(
                    facecolor=shade,
                    edgecolor=_EDGE_COLOUR,
                    lw=0.5,
                    label=escape_label(f"{condition}: {label}", LEGEND_LABEL_LENGTH, 2),
                )
                for shade, label in zip(palette, labels, strict=False)
            ],
        )

    def draw(self, axes: Axes, alpha: float | None = None) -> None:
        """Fill each run over the full height of `axes`, behind its other artists."""
        x = self.spans[:, [0, 0, 1, 1]]
        corners = np.stack([x, np.broadcast_to([0, 1, 1, 0], x.shape)], axis=-1)
        rectangles = PolyCollection(
            list(corners), facecolors=self.shades, lw=0, alpha=alpha, antialiased=False, zorder=0
        )
        rectangles.set_transform(axes.get_xaxis_transform())
        axes.add_collection(rectangles, autolim=False)
