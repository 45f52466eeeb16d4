"""Join the search's estimates and the leaves into one certified list, in the caller's units."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxld._core.linalg import divide, dot, root, rounding
from jaxld._core.result import Status, first_problem
from jaxld._core.rows import Rows
from jaxld._core.sample import FEWEST_INLIERS, Sample
from jaxld._core.shapes import Shapes, gate
from jaxld._core.sharding import replicate
from jaxld._core.stage import stage
from jaxld.decode.candidates import Candidates
from jaxld.decode.radii import radii_from
from jaxld.decode.reduction import Entries, leaves_to_keep, without_duplicates
from jaxld.decode.walk import Forest
from jaxld.multifilter import Tails


@stage("length")
def assemble(
    rows: Rows,
    sample: Sample,
    forest: Forest,
    proposed: tuple[Entries, Float[Array, " rows"], Shapes] | None,
    tails: Tails,
    alpha: ArrayLike,
    length: int,
) -> Candidates:
    """The list, padded to `length`. `proposed` has the search's entries, the weight left over and the shapes."""
    frame = sample.frame

    def located(entries: Entries) -> Array:
        return jax.lax.stop_gradient(frame.project(entries.means))

    limit = jnp.floor((3 if sample.sigma is None else 1.5) / alpha)
    if proposed is None:
        leaves, shapes = _leaf_entries(rows, sample, forest, sample.weight), None
        polished = leaves.only(jnp.zeros_like(leaves.valid)).heaviest(1)
    else:
        polished, unexplained, shapes = proposed
        polished = without_duplicates(polished.heaviest(min(2 * length + 2, len(polished.valid))), limit)
        leaves = _leaf_entries(rows, sample, forest, unexplained)
    loose = leaves.support > alpha / 4
    listed = located(polished), polished.sigmas, polished.valid
    leaves = leaves.only(leaves_to_keep(*listed, forest.leaves, leaves.valid, loose, limit))
    everything = jax.tree.map(lambda *parts: jnp.concatenate(parts), polished, leaves)
    entries = _covering_every_guess(everything.heaviest(length), forest)
    blur = rounding(located(entries))

    radii = radii_from(forest, located(entries), entries.sigmas, entries.valid, frame)
    too_wide = jnp.any(entries.valid & jnp.isfinite(radii) & (radii - blur > entries.sigmas * tails.widest_radius()))
    too_few = sample.sigma is None and alpha * jnp.sum(sample.weight > 0) < FEWEST_INLIERS * sample.weight.sum()
    problems = frame.problems | {
        Status.TOO_FEW_ROWS: too_few,
        Status.NO_GROUP: forest.count == 0,
        Status.SIZE_TOO_SMALL: everything.valid.sum() > length,
        Status.OUT_OF_STEPS: ~forest.complete | too_wide | jnp.any(forest.real & jnp.isinf(forest.leaves.radius)),
    }
    radii = jnp.where(too_few, jnp.inf, radii)
    result = Candidates(
        means=entries.means * frame.unit,
        radii=jnp.where(entries.valid, radii, radii[0]) * frame.unit,
        sigmas=entries.sigmas * frame.unit,
        support=jnp.where(entries.valid, entries.support, 0),
        valid=entries.valid,
        spreads=jnp.maximum(entries.spreads, blur / frame.dim**0.5 + 1e-12 + 1e-6 * entries.thresholds) * frame.unit,
        thresholds=jnp.maximum(entries.thresholds, 2 * blur) * frame.unit,
        shapes=shapes and frame.lift_shapes(shapes.with_spheres(1).take(entries.shape)),
        heavy_tails=jnp.asarray(tails.heavy),
        code=first_problem(problems),
    )
    return replicate(result, rows.x)


def _covering_every_guess(entries: Entries, forest: Forest) -> Entries:
    """A list that was cut short may lack the widest guesses of sigma. Its widest entries then take those on."""
    guess = jnp.max(forest.leaves.sigma, where=forest.real, initial=0)
    guess = jnp.maximum(guess, jnp.nan_to_num(forest.skipped_from, posinf=0))
    widest = entries.sigmas >= jnp.max(entries.sigmas, where=entries.valid, initial=0)
    return dataclasses.replace(entries, sigmas=jnp.where(widest, jnp.maximum(entries.sigmas, guess), entries.sigmas))


def _leaf_entries(rows: Rows, sample: Sample, forest: Forest, unexplained: Float[Array, " rows"]) -> Entries:
    """An entry for each leaf's own mean. Its support is the `unexplained` weight in it."""
    frame, leaves, span = sample.frame, forest.leaves, sample.x.shape[1]

    def weigh(i: Array, support: Array) -> Array:
        return support.at[i].set(jnp.sum(jnp.unpackbits(leaves.member[i], count=len(unexplained)) * unexplained))

    return Entries(
        means=_as_average(frame.lift(leaves.mean), leaves.member, *sample.as_given(rows)),
        sigmas=leaves.sigma,
        support=jax.lax.fori_loop(0, forest.count, weigh, jnp.zeros_like(leaves.mass)),
        valid=forest.real,
        spreads=root(leaves.variance * span / frame.dim),
        thresholds=root(gate(span) * leaves.variance),
        shape=jnp.full(len(leaves.mass), -1),
        steered=jnp.zeros_like(forest.real),
    )


@jax.custom_jvp
def _as_average(means: Array, member: Array, x: Array, weight: Array) -> Array:
    """`means`, known to average the rows that the packed bits `member` mark, and differentiated as such."""
    return means


@_as_average.defjvp
def _average_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    means, member, x, weight = primals
    marks = jnp.unpackbits(member, axis=1, count=len(x)).astype(x.dtype)
    moved = dot(marks * weight, tangents[2]) + dot(marks * tangents[3], x) - dot(marks, tangents[3])[:, None] * means
    return means, moved * divide(jnp.ones(()), dot(marks, weight))[:, None]
