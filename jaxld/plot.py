"""Pictures of results. Needs the `plot` extra. Each function draws on `ax`, or on new axes, and returns them."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from jaxld import Candidates, SphericalMixture, Tree
from jaxld._new_rows import rows_like
from jaxld._rows import flatten
from jaxld.multifilter import Verdict

_MOST_ROWS = 20_000


def candidates(result: Candidates, x: Any, ax: Axes | None = None) -> Axes:
    """The candidates and their certified balls over the rows, each row in the colour of its candidate."""
    labels = np.pad(result.inliers(x), ((1, 0), (0, 0))).argmax(0) - 1
    return _discs(ax, x, labels, result, result.radii, "Candidates and their certified balls")


def mixture(fit: SphericalMixture, x: Any, ax: Axes | None = None) -> Axes:
    """The components, circled at two sigmas, over the rows. Junk is grey."""
    title = f"Components at two sigmas; {float(fit.outlier_fraction):.0%} junk"
    return _discs(ax, x, np.asarray(fit.predict(x)), fit, 2 * fit.sigmas, title)


def tree(result: Candidates | Tree, ax: Axes | None = None) -> Axes:
    """The multifilter tree, left to right: each node's cut, its share of the rows, and each leaf's radius."""
    nodes = result if isinstance(result, Tree) else result.tree
    if nodes is None:
        raise ValueError("This result has no tree: call list_decode without size=.")
    parents = np.asarray(nodes.parent)
    ends = ~np.isin(np.arange(len(nodes)), parents)
    depth, height = np.zeros(len(nodes)), -np.cumsum(ends, dtype=float)
    for node, parent in enumerate(parents):
        depth[node] = 0 if parent < 0 else depth[parent] + 1
    for node in np.flatnonzero(~ends)[::-1]:
        height[node] = height[parents == node].mean()

    if ax is None:
        ax = plt.subplots(figsize=(2 + 1.4 * depth.max(initial=0), 1.2 + 0.55 * ends.sum()), layout="constrained")[1]
    colours = {Verdict.YES: "#c7e9c0", Verdict.NO: "#d9d9d9", Verdict.FILTER: "#fdd0a2", Verdict.SPLIT: "#c6dbef"}
    for node, parent in enumerate(parents):
        if parent >= 0:
            ax.plot(depth[[parent, node]], height[[parent, node]], color="grey", linewidth=1)
        verdict = Verdict(int(nodes.verdict[node]))
        title = f"radius {nodes.radius[node]:.3g}" if verdict == Verdict.YES else nodes.describe(node)
        box = {"boxstyle": "round", "facecolor": colours[verdict], "edgecolor": "none"}
        text = f"{title}\n{nodes.mass[node]:.1%} of rows"
        ax.text(depth[node], height[node], text, ha="center", va="center", fontsize=8, bbox=box)
    ax.set(xlim=(-0.5, depth.max(initial=0) + 0.5), ylim=(-ends.sum() - 0.6, -0.4), title="The multifilter tree")
    ax.set_axis_off()
    return ax


def _discs(ax: Axes | None, x: Any, labels: np.ndarray, result: Any, radii: Any, title: str) -> Axes:
    ax = ax or plt.subplots(figsize=(6, 5), layout="constrained")[1]
    rows, valid = np.asarray(rows_like(x, result.means, result.columns), float), np.asarray(result.valid)
    means, radii = np.asarray(flatten(result.means)[0], float)[valid], np.asarray(radii)[valid]
    shown = np.flatnonzero(np.isfinite(rows).all(1))[:: -(-len(rows) // _MOST_ROWS)]
    rows, labels = rows[shown], labels[shown]
    plane = _plane(means, rows[labels >= 0])
    points, centres = rows @ plane.T, means @ plane.T

    ax.scatter(*points[labels < 0].T, s=3, color="0.7", linewidths=0)
    for i, (centre, radius) in enumerate(zip(centres, radii, strict=True)):
        ax.scatter(*points[labels == i].T, s=3, color=f"C{i}", linewidths=0, alpha=0.6)
        ax.add_patch(Circle(tuple(centre), radius if np.isfinite(radius) else 0, fill=False, color=f"C{i}"))
    ax.scatter(*centres.T, marker="x", color="black", zorder=3)
    if len(means):  # frame what was found, however far the junk goes
        reach = np.where(np.isfinite(radii), radii, 0)[:, None]
        found = np.concatenate([points[labels >= 0], centres - reach, centres + reach])
        low, high = found.min(0), found.max(0)
        margin = 0.3 * (high - low).max() or 1
        ax.set(xlim=(low[0] - margin, high[0] + margin), ylim=(low[1] - margin, high[1] + margin))
    ax.set(title=title, aspect="equal")
    return ax


def _plane(means: Float[np.ndarray, "k dim"], rows: Float[np.ndarray, "rows dim"]) -> Float[np.ndarray, "2 dim"]:
    """Orthonormal axes that show the means far apart, so that a ball is drawn as a circle of its own radius."""
    dim = means.shape[1]
    if dim <= 2 or not len(means) or len(means) + len(rows) < 2:
        return np.eye(2, dim)
    centre, rows = means.mean(0), rows[:200]
    return np.linalg.svd(np.concatenate([means - centre, 0.01 * (rows - centre)]), full_matrices=False)[2][:2]
