"""The exponential-time decoder of Proposition 5.1. Below `minimax_decode`, lengths are in grid steps."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from jaxld._core.arguments import check_alpha, check_positive

MAX_GRID_POINTS = 10**6
Points = Float[np.ndarray, "points dim"]


def minimax_decode(x: ArrayLike, alpha: float, u: float, *, resolution: float | None = None) -> Points:
    """At most 1.13 / alpha candidates, one of them within 2u + resolution of the mean (Proposition 5.1).

    The one assumption is that some share `alpha` of the rows, the inliers, has at most a share alpha / 10 of its rows
    `u` or more from the mean along any one direction. Enough samples satisfy it with the `u` of Corollary 5.3.

    The paper covers every location that could be such a mean with balls of radius 2u. Deciding whether a location
    could be takes a search over all subsets, but Claim 5.2's proof uses only the directions between list entries,
    so only those are tested here:

    1. Take a grid with a point g within rho = resolution / 3 of the mean, and let w = u + rho. For any k directions,
       at least alpha N (1 - k alpha / 10) of the N rows are within w of g along all of them.
    2. Keep the grid points that pass this test on the coordinate axes.
    3. List kept points, densest first, each more than 2w from the others, until all are within 2w of an entry.
    4. The rows within w of an entry along its directions to all other entries belong to no other entry. So L entries
       that all pass the test have L alpha (1 - L alpha / 10) <= 1. Once L exceeds 1.13 / alpha this is false: an
       entry fails, and is struck from the grid.

    g is never struck, so it ends within 2w of an entry, and the error is at most 2w + rho = 2u + resolution.

    Args:
        x: Rows, of shape (N, dim) or (N,). A row with NaN or infinity, or over 2^50 grid steps out, is junk.
        alpha: The inliers' share, in (0, 1].
        u: How far the inliers reach along one direction, as above.
        resolution: What the grid adds to the error. By default u / 10 up to two dimensions, and u / 2 above.

    Returns:
        A float64 NumPy array of shape (L, dim). It is empty only if the assumption fails everywhere.

    Raises:
        ValueError: If the grid's size, about (1 + (1 + 3u / resolution) sqrt(dim))^dim / alpha, is over a million.
            By default that allows dim <= 3 down to alpha = 0.003, and dim = 4 down to 0.051.
    """
    rows = np.asarray(x)
    if rows.ndim not in (1, 2) or rows.size == 0 or rows.dtype.kind == "c":
        raise ValueError(f"x must be real and non-empty, of shape (N, dim) or (N,); got {rows.dtype} {rows.shape}.")
    rows = rows.reshape(len(rows), -1)
    total, dim = rows.shape
    if resolution is None:
        resolution = u / 10 if dim <= 2 else u / 2
    check_alpha(alpha)
    check_positive(u=u, resolution=resolution)

    step = 2 * (resolution / 3) / math.sqrt(dim)
    width = (u + resolution / 3) / step
    # A row is within w of at most (2w + 1)^dim grid points, and a point that is kept needs about alpha N rows.
    digits = dim * math.log10(2 * width + 1) - math.log10(alpha)
    if digits > math.log10(MAX_GRID_POINTS):
        raise ValueError(
            f"x has {dim} columns, which at alpha={alpha} and resolution={resolution:g} need about 10^{digits:.1f} "
            f"grid points; the limit is {MAX_GRID_POINTS:,}. Raise resolution, or use jaxld.list_decode."
        )

    def needed(directions: int) -> int:
        return math.ceil(alpha * total * (1 - directions * alpha / 10) * (1 - 1e-12))

    rows = rows.astype(float)
    rows = rows[np.all(np.abs(rows) <= 2.0**50 * step, axis=1)] / step
    kept = sorted(_dense_points(rows, np.ones(len(rows)), (), width, needed), reverse=True)
    grid = np.reshape([point for _, point in kept], (-1, dim))
    return step * _cover(grid, rows, width, needed, longest=math.floor(1.13 / alpha))


def _dense_points(
    rows: Points,
    closeness: Float[np.ndarray, " points"],
    prefix: tuple[float, ...],
    width: float,
    needed: Callable[[int], int],
) -> Iterator[tuple[float, tuple[float, ...]]]:
    """Step 2: each grid point that starts with `prefix` and passes on the remaining axes, after its kernel density.

    `rows` are those within `width` of the prefix, and `closeness` is their kernel weight so far.
    """
    axis = len(prefix)
    if axis == rows.shape[1]:
        yield closeness.sum(), prefix
        return
    order, count = np.argsort(rows[:, axis]), needed(axis + 1)
    rows, closeness = rows[order], closeness[order]
    values = rows[:, axis]
    # Any run of `count` sorted values holds one of these anchors, so far junk adds nothing to the grid.
    anchors, reach = np.round(values[count - 1 :: count]), math.ceil(width)
    centres = np.unique(anchors[:, None] + np.arange(-reach, reach + 1))
    starts, stops = np.searchsorted(values, centres - width), np.searchsorted(values, centres + width, side="right")
    for centre, start, stop in zip(centres, starts, stops, strict=True):
        if stop - start >= count:
            weights = closeness[start:stop] * (1 - ((values[start:stop] - centre) / width) ** 2)
            yield from _dense_points(rows[start:stop], weights, (*prefix, centre), width, needed)


def _cover(grid: Points, rows: Points, width: float, needed: Callable[[int], int], longest: int) -> Points:
    """Steps 3 and 4: at most `longest` grid points, with all that were not struck within 2 * `width` of them."""
    entries: list[int] = []
    covers = np.zeros(len(grid), int)  # entries near each point; a struck point keeps a count of 1 for good

    def near(entry: int) -> np.ndarray:
        return np.linalg.norm(grid - grid[entry], axis=1) <= 2 * width

    def fails(entry: int) -> bool:
        directions = grid[[other for other in entries if other != entry]] - grid[entry]
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        within = np.all(np.abs(directions @ (rows - grid[entry]).T) <= width, axis=0)
        return bool(within.sum() < needed(len(directions)))

    while not covers.all():
        entries.append(int(covers.argmin()))
        covers += near(entries[-1])
        if len(entries) > longest:
            struck = next(filter(fails, reversed(entries)))
            entries.remove(struck)
            covers -= near(struck)
            covers[struck] += 1
    return grid[entries]
