"""Pictures of results. Needs the `plot` extra. Each function draws on `ax`, or on new axes, and returns them."""

from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.patches import Circle, Ellipse

from jaxld import Candidates, Mixture, SphericalMixture, Tree
from jaxld._core.new_rows import rows_like
from jaxld._core.rows import flatten
from jaxld.multifilter import Verdict

_MOST_ROWS = 20_000


def candidates(result: Candidates, x: Any, ax: Axes | None = None) -> Axes:
    """The candidates and their certified balls over the rows, each row in the colour of its candidate."""
    labels = np.pad(result.inliers(x), ((1, 0), (0, 0))).argmax(0) - 1
    radii = np.nan_to_num(np.asarray(result.radii, float), posinf=0)  # one that is ruled out has no ball

    def ball(i: int, centre: np.ndarray, _: np.ndarray) -> Ellipse:
        return Circle(tuple(centre), radii[i])

    return _draw(ax, x, labels, result, ball, "Candidates and their certified balls", "equal")


def mixture(fit: Mixture | SphericalMixture, x: Any, ax: Axes | None = None) -> Axes:
    """The components, outlined at two standard deviations, over the rows. Junk is grey."""

    def outline(i: int, centre: np.ndarray, plane: np.ndarray) -> Ellipse:
        if fit.shapes is None:
            return Circle(tuple(centre), 2 * float(fit.sigmas[i]))
        variances, axes = np.linalg.eigh(np.asarray(fit.shapes.matrices(plane)[i], float))
        height, width = 4 * float(fit.sigmas[i]) * np.sqrt(np.maximum(variances, 0))
        return Ellipse(tuple(centre), width, height, angle=np.degrees(np.arctan2(axes[1, 1], axes[0, 1])))

    title = f"Components at two sigmas; {float(fit.outlier_fraction):.0%} junk"
    return _draw(ax, x, np.asarray(fit.predict(x)), fit, outline, title, "equal" if fit.shapes is None else "auto")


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


def _draw(
    ax: Axes | None, x: Any, labels: np.ndarray, result: Any, patch: Callable[..., Ellipse], title: str, aspect: str
) -> Axes:
    """`patch(i, centre, plane)` outlines entry `i` of the result."""
    ax = ax or plt.subplots(figsize=(6, 5), layout="constrained")[1]
    rows = np.asarray(rows_like(x, result.means, result.columns), float)
    means = np.asarray(flatten(result.means)[0], float)[np.asarray(result.valid)]
    shown = np.flatnonzero(np.isfinite(rows).all(1))[:: -(-len(rows) // _MOST_ROWS)]
    rows, labels = rows[shown], labels[shown]
    plane = _plane(means, rows[labels >= 0])
    points, centres = rows @ plane.T, means @ plane.T

    ax.scatter(*points[labels < 0].T, s=3, color="0.7", linewidths=0)
    found = [points[labels >= 0]]
    for i, centre in enumerate(centres):
        ax.scatter(*points[labels == i].T, s=3, color=f"C{i}", linewidths=0, alpha=0.6)
        outline = patch(i, centre, plane)
        outline.set(fill=False, color=f"C{i}")
        found.append(outline.get_patch_transform().transform(outline.get_path().vertices))
        ax.add_patch(outline)
    ax.scatter(*centres.T, marker="x", color="black", zorder=3)
    if len(means):  # frame what was found, however far the junk goes
        low, high = np.concatenate(found).min(0), np.concatenate(found).max(0)
        margin = 0.3 * (np.full(2, (high - low).max()) if aspect == "equal" else high - low)
        low, high = low - np.where(margin > 0, margin, 1), high + np.where(margin > 0, margin, 1)
        ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]))
    ax.set(title=title, aspect=aspect)
    return ax


def _plane(means: Float[np.ndarray, "k dim"], rows: Float[np.ndarray, "rows dim"]) -> Float[np.ndarray, "2 dim"]:
    """Orthonormal axes that show the means far apart, so that a ball is drawn as a circle of its own radius."""
    dim = means.shape[1]
    if dim <= 2 or not len(means) or len(means) + len(rows) < 2:
        return np.eye(2, dim)
    centre, rows = means.mean(0), rows[:200]
    return np.linalg.svd(np.concatenate([means - centre, 0.01 * (rows - centre)]), full_matrices=False)[2][:2]
