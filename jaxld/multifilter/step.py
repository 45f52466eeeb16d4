"""MainSubroutine (Proposition 3.6): one pure, fixed-shape step down the tree of subsets."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, UInt8

from jaxld._core.keys import Draw
from jaxld._core.linalg import dot, normalise, rounding_error, safe_sqrt, squared_norm
from jaxld._core.stage import stage, where_needed
from jaxld.multifilter.basic import ball_multifilter, ball_or_linear
from jaxld.multifilter.certificate import certificate
from jaxld.multifilter.harmonic import harmonic_multifilter
from jaxld.multifilter.preference import LOW_ODDS
from jaxld.multifilter.spectral import spectral_check
from jaxld.multifilter.subset import Cut, Stage, Subset, Verdict
from jaxld.multifilter.tails import Tails
from jaxld.polynomials import to_tensor

MAX_TRIMS = 6  # filters above degree 1 on a path


class Node(eqx.Module):
    """A subset of the rows, and what would follow if it held the inliers.

    Attributes:
        keep: which rows it has.
        sigma: the bound on the inliers' spread.
        kept: the share of the inliers that it would have.
        depth: the cuts that led to it.
        trims: how many of those were filters above degree 1.
        axis, origin, span: along `axis`, the last linear cut left the true mean within `span` of `origin`.
        centre, radius: its parent's certificate, which still holds.
    """

    keep: Bool[Array, " rows"]
    sigma: Float[Array, ""]
    kept: Float[Array, ""]
    depth: Int[Array, ""]
    trims: Int[Array, ""]
    axis: Float[Array, " dim"]
    origin: Float[Array, " dim"]
    span: Float[Array, "2"]
    centre: Float[Array, " dim"]
    radius: Float[Array, ""]

    @classmethod
    def root(cls, keep: Array, sigma: ArrayLike, tails: Tails, dim: int) -> "Node":
        origin, count, unknown = jnp.zeros(dim), jnp.zeros((), int), jnp.array([-jnp.inf, jnp.inf], float)
        slab = origin.at[0].set(1), origin, unknown
        return cls(keep, jnp.asarray(sigma, float), tails.core, count, count, *slab, origin, unknown[1])


class Leaf(eqx.Module):
    """Where the true mean is, if a node holds the inliers: in a ball about `mean`, and in two cylinders.

    Cylinder c runs through `mean` along `axes[c]`, over `spans[c]`, with radius `widths[c]`.
    """

    mean: Float[Array, " dim"]
    radius: Float[Array, ""]
    axes: Float[Array, "2 dim"]
    spans: Float[Array, "2 2"]
    widths: Float[Array, "2"]
    sigma: Float[Array, ""]
    mass: Float[Array, ""]
    variance: Float[Array, ""]  # per coordinate
    member: UInt8[Array, " bytes"]  # the node's rows as packed bits

    @classmethod
    def blank(cls, x: Float[Array, "rows dim"]) -> "Leaf":
        """Zeros in the shapes of a leaf of `x`."""
        rows, dim = x.shape
        shapes = dim, (), (2, dim), (2, 2), 2, (), (), ()
        fields: list[Any] = [*(np.zeros(shape, x.dtype) for shape in shapes), np.zeros(-(-rows // 8), np.uint8)]
        return cls(*fields)


class Outcome(eqx.Module):
    """A step's verdict. FILTER uses the first child and SPLIT both. `leaf` is sound whatever the verdict."""

    verdict: Int[Array, ""]
    stage: Int[Array, ""]
    children: tuple[Node, Node]
    leaf: Leaf


@stage("degree")
def main_subroutine(
    x: Float[Array, "rows dim"], weight: Float[Array, " rows"], node: Node, tails: Tails, key: PRNGKeyArray, degree: int
) -> Outcome:
    """Try the multifilters from the cheapest up to `degree`, and certify the node as far as they looked."""
    at_depth = jax.random.fold_in(jax.random.fold_in(key, Draw.SPECTRA), node.depth)
    keys = [jax.random.fold_in(at_depth, number) for number in range(degree)]
    subset = Subset.of(x, jnp.where(node.keep, weight, 0), node.sigma, node.kept, tails)
    spectrum = spectral_check(subset, 1, keys[0])
    moved = safe_sqrt(squared_norm(subset.mean - node.centre)) + rounding_error(node.centre)
    inherited = (node.radius + moved) / node.sigma
    radius = jnp.minimum(certificate(subset, spectrum, 1), inherited)
    directions = jnp.concatenate([spectrum.vectors, _towards_outliers(subset, spectrum.vectors, key), node.axis[None]])
    cut, ranges = ball_or_linear(subset, radius, directions, jnp.maximum(spectrum.bounds[1], 1))
    if degree > 1:  # higher moments are more sensitive to far rows, so the ball filter drops more for them
        cut = ball_multifilter(subset, radius, degree).otherwise(cut)
    for higher in range(2, degree + 1):
        undecided = (cut.verdict == Verdict.YES) & (subset.odds > LOW_ODDS)
        attempt = functools.partial(_at_degree, higher, subset, cut, radius, keys[higher - 1], key)
        cut, radius = where_needed(undecided, attempt, (cut, radius))

    # Where far rows lie in every direction, each filter above degree 1 drops only a few. So their number is limited.
    trimmed = (cut.verdict == Verdict.FILTER) & (cut.stage > Stage.BASIC)
    verdict = jnp.where(trimmed & (node.trims >= MAX_TRIMS), int(Verdict.YES), cut.verdict)

    across = jnp.fmin(jnp.sqrt(spectrum.bounds[1] * subset.odds) + tails.shift(node.kept), radius)
    span = node.span + dot(node.origin - subset.mean, node.axis)  # with fewer rows, less of it may still be feasible
    leaf = Leaf(
        mean=subset.mean,
        radius=radius * node.sigma,
        axes=jnp.stack([spectrum.vectors[0], node.axis]),
        spans=jnp.stack([ranges[0] * node.sigma, jnp.clip(span, *ranges[-1] * node.sigma)]),
        widths=jnp.stack([across, radius]) * node.sigma,
        sigma=node.sigma,
        mass=subset.weight.sum(),
        variance=jnp.sum(subset.shares * squared_norm(subset.y)) * node.sigma**2 / x.shape[1],
        member=jnp.packbits(subset.weight > 0),
    )

    def child(c: int) -> Node:
        slab = cut.direction, subset.mean, cut.feasible[c] * node.sigma
        slab = jax.tree.map(
            lambda *pair: jnp.where(cut.direction.any(), *pair), slab, (node.axis, node.origin, node.span)
        )
        confined = slab[0], slab[1], slab[2], leaf.mean, leaf.radius
        return Node(cut.keep[c], node.sigma, cut.kept[c], node.depth + 1, node.trims + trimmed, *confined)

    return Outcome(verdict, cut.stage, (child(0), child(1)), leaf)


def _at_degree(
    degree: int, subset: Subset, cut: Cut, radius: Array, spectral_key: PRNGKeyArray, key: PRNGKeyArray
) -> tuple[Cut, Array]:
    """HarmonicMultifilter's cut, where `cut` said YES; and `radius`, or this degree's certificate if that is less."""
    spectrum = spectral_check(subset, degree, spectral_key)
    radius = jnp.minimum(radius, certificate(subset, spectrum, degree))

    def try_polynomial(cut: Cut, coefficients: Array) -> tuple[Cut, None]:
        tensor = to_tensor(coefficients, subset.y.shape[1], degree)
        usable = (cut.verdict == Verdict.YES) & coefficients.any()
        return where_needed(usable, lambda: harmonic_multifilter(subset, tensor, radius, key), cut), None

    # The top polynomial is often just the squared norm, so the second is tried too.
    return jax.lax.scan(try_polynomial, cut, spectrum.vectors[:2])[0], radius


def _towards_outliers(subset: Subset, axes: Float[Array, "k dim"], key: PRNGKeyArray) -> Float[Array, "2k dim"]:
    """Tensor power steps turn each axis, both ways, towards a single outlying group.

    Where several groups are equally far, the eigenvectors are arbitrary blends and separate none of them.
    """
    pilot = subset.pilot(key)

    def reach(directions: Array, y: Array) -> Array:
        """How far each row lies along each direction, as a share of the farthest."""
        along = dot(directions, y.T)
        return jnp.maximum(along, 0) / jnp.maximum(along.max(1, keepdims=True), 1e-30)

    def power_step(_: Array, directions: Array) -> Array:
        return normalise(dot(reach(directions, pilot) ** 3, pilot))

    rough = jax.lax.fori_loop(0, 5, power_step, jnp.concatenate([axes, -axes]))
    # Powers rest on a few rows. The plain mean of the outer half is less noisy, and so gives a truer slab.
    return normalise(dot(jnp.where(reach(rough, subset.y) > 0.5, subset.shares, 0), subset.y))
