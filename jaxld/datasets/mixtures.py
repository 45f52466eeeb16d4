"""Mixtures of spherical Gaussians (Section 4)."""

import math

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray
from numpy.typing import ArrayLike

from jaxld._core.arguments import check_counts, check_positive
from jaxld.datasets._sampling import blobs, generator, scatter, touching_balls
from jaxld.mixture import SphericalMixture


class MixtureSample(eqx.Module):
    """Shuffled float32 rows, the component of each (-1 for junk), and the true model."""

    x: Float[np.ndarray, "rows dim"]
    labels: Int[np.ndarray, " rows"]
    model: SphericalMixture


def spherical_mixture(
    key: PRNGKeyArray,
    rows: int,
    dim: int,
    components: int,
    separation: float,
    *,
    weights: ArrayLike | None = None,
    sigmas: ArrayLike = 1.0,
    junk: float = 0.0,
) -> MixtureSample:
    """Rows from a mixture of spherical Gaussians, with junk if asked for.

    Args:
        separation: The smallest distance between two means, in units of that pair's mean sigma. Up to `dim`
            components of one sigma are all exactly this far apart; more than `dim` each have a neighbour this close.
        weights: Relative, and equal by default. Each component gets its share of the rows, to within one row.
        sigmas: One for all components, or one each.
        junk: The share of rows that belong to no component. Half are scattered far away, and half form groups of a
            twentieth of the lightest component's weight, outside the mixture.
    """
    check_counts(rows=rows, dim=dim, components=components)
    check_positive(separation=separation)
    if not 0 <= junk < 1:
        raise ValueError(f"junk must be in [0, 1), got {junk}.")
    scales = _per_component("sigmas", sigmas, components)
    shares = _per_component("weights", 1.0 if weights is None else weights, components)
    shares = shares / shares.sum()
    rng = generator(key)

    means = touching_balls(rng, separation * scales / 2, dim)
    means -= means.mean(axis=0)
    junk_rows = round(junk * rows)
    counts = np.diff(np.round(np.cumsum(shares) * (rows - junk_rows)), prepend=0).astype(int)
    labels = np.repeat(np.arange(components), counts)
    clean = means[labels] + scales[labels, None] * rng.standard_normal((len(labels), dim))

    reach = np.max(np.linalg.norm(means, axis=1) + scales * (math.sqrt(dim) + 6))  # no component's row is further out
    typical, crumb_rows = float(np.median(scales)), junk_rows // 2
    crumb_centres = scatter(rng, 1 + crumb_rows // max(1, counts.min() // 20), dim, 2 * reach, 4 * reach)
    crumbs = blobs(rng, crumb_rows, crumb_centres, typical)
    far = scatter(rng, junk_rows - crumb_rows, dim, 2 * reach, 1000 * reach)

    offset, order = 3 * typical * rng.standard_normal(dim), rng.permutation(rows)
    x = (np.concatenate([clean, crumbs, far]) + offset).astype(np.float32)
    labels = np.concatenate([labels, np.full(junk_rows, -1)]).astype(np.int32)
    parameters = (jax.device_put(values.astype(np.float32)) for values in (means + offset, scales, shares))
    return MixtureSample(x[order], labels[order], SphericalMixture(*parameters, outlier_fraction=junk))


def _per_component(name: str, values: ArrayLike, components: int) -> Float[np.ndarray, " components"]:
    array = np.asarray(values, float)
    if array.shape not in [(), (components,)] or not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(f"{name} must be one positive, finite number or {components} of them, got {values}.")
    return np.broadcast_to(array, components)
