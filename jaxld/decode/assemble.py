"""Join the polished estimates and the leaves into one certified list, in the caller's units."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxld._linalg import divide, dot, root, squared_norm
from jaxld._result import Status, first_problem
from jaxld._rows import Rows
from jaxld._sample import Sample
from jaxld._sharding import replicate
from jaxld._stage import stage
from jaxld.decode.candidates import Candidates
from jaxld.decode.drivers import Forest
from jaxld.decode.polish import Found, propose
from jaxld.decode.radii import certify
from jaxld.decode.reduction import Entries, leaves_to_keep, without_duplicates
from jaxld.groups.pieces import gate
from jaxld.multifilter import Tails

FEWEST_INLIERS = 2.5  # without sigma: two rows give one distance, which may be any share of their spread


@stage("length")
def assemble(
    rows: Rows,
    sample: Sample,
    forest: Forest,
    found: Found | None,
    guesses: Float[Array, " guesses"],
    tails: Tails,
    alpha: ArrayLike,
    length: int,
) -> Candidates:
    """The list, padded to `length`. `found` is what polishing found, if it ran."""
    frame = sample.frame

    def located(entries: Entries) -> Array:
        return jax.lax.stop_gradient(frame.project(entries.means))

    limit = jnp.floor((3 if sample.sigma is None else 1.5) / alpha)
    if found is None:
        leaves = _leaf_entries(rows, sample, forest, sample.weight)
        polished = leaves.only(jnp.zeros_like(leaves.valid)).heaviest(1)
    else:
        polished, unexplained = propose(rows, sample, found, guesses, alpha)
        polished = without_duplicates(polished.heaviest(min(2 * length + 2, len(polished.valid))), limit)
        leaves = _leaf_entries(rows, sample, forest, unexplained)
    loose = leaves.support > alpha / 4
    listed = located(polished), polished.sigmas, polished.valid
    leaves = leaves.only(leaves_to_keep(*listed, forest.leaves, leaves.valid, loose, limit))
    everything = jax.tree.map(lambda *parts: jnp.concatenate(parts), polished, leaves)
    entries = everything.heaviest(length)

    radii = certify(located(entries), entries.sigmas, entries.valid, forest)
    too_wide = jnp.any(entries.valid & (radii > entries.sigmas * tails.widest_radius()))
    too_few = sample.sigma is None and alpha * jnp.sum(sample.weight > 0) < FEWEST_INLIERS * sample.weight.sum()
    problems = frame.problems | {
        Status.TOO_FEW_ROWS: too_few,
        Status.NO_GROUP: forest.count == 0,
        Status.SIZE_TOO_SMALL: everything.valid.sum() > length,
        Status.OUT_OF_STEPS: ~forest.complete | too_wide,
    }
    # A candidate that no leaf reaches is ruled out, and claims nothing. Nor does any if real rows may have gone unseen.
    rounding = 4 * jnp.finfo(radii.dtype).eps * root(squared_norm(located(entries)))
    radii = jnp.where((radii > 0) & frame.sound & ~frame.overflowed & ~jnp.asarray(too_few), radii + rounding, jnp.inf)
    result = Candidates(
        means=rows.layout.restore(entries.means * frame.unit),
        radii=jnp.where(entries.valid, radii, radii[0]) * frame.unit,
        sigmas=entries.sigmas * frame.unit,
        support=jnp.where(entries.valid, entries.support, 0),
        valid=entries.valid,
        spreads=jnp.maximum(entries.spreads, rounding / frame.dim**0.5 + 1e-12) * frame.unit,
        thresholds=jnp.maximum(entries.thresholds, 2 * rounding) * frame.unit,
        heavy_tails=jnp.asarray(tails.heavy),
        columns=rows.layout.columns,
        code=first_problem(problems),
    )
    return replicate(result, rows.x)


def _leaf_entries(rows: Rows, sample: Sample, forest: Forest, unexplained: Float[Array, " rows"]) -> Entries:
    """An entry for each leaf's own mean. Its support is the `unexplained` weight in it."""
    frame, leaves, span = sample.frame, forest.leaves, sample.x.shape[1]

    def weigh(i: Array, support: Array) -> Array:
        return support.at[i].set(jnp.sum(jnp.unpackbits(leaves.member[i], count=len(unexplained)) * unexplained))

    x, weight = frame.clean(*jax.tree.map(lambda array: array[sample.index], (rows.x, rows.weight)))
    weight *= jax.lax.stop_gradient(divide(sample.weight, weight))
    return Entries(
        means=_as_average(frame.lift(leaves.mean), leaves.member, x, weight),
        sigmas=leaves.sigma,
        support=jax.lax.fori_loop(0, forest.count, weigh, jnp.zeros_like(leaves.mass)),
        valid=forest.real,
        spreads=root(leaves.variance * span / frame.dim),
        thresholds=root(gate(span) * leaves.variance),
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
