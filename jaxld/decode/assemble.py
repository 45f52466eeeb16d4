"""The list: the search's classes, the spheres that hide among them, and the leaves that neither accounts for."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxld._core.linalg import dot, rounding_error, safe_divide, safe_sqrt
from jaxld._core.result import Status, first_problem
from jaxld._core.rows import Rows
from jaxld._core.sample import FEWEST_INLIERS, Sample
from jaxld._core.shapes import Shapes, chi_square_cutoff
from jaxld._core.sharding import replicate
from jaxld._core.stage import stage
from jaxld.decode.candidates import Candidates
from jaxld.decode.guesses import least_guess_above
from jaxld.decode.radii import Listed
from jaxld.decode.reduction import SPHERE, Entries, leaves_to_keep
from jaxld.decode.worklist import Forest
from jaxld.multifilter import Tails
from jaxld.multifilter.preference import LEAST_KEPT
from jaxld.search import HEAVY

LONGEST = 1.5  # times 1 / alpha; without sigma, classes and spheres may be twice as many


class Reduced(NamedTuple):
    entries: Entries
    listed: Listed  # the same, in the sample's coordinates and outside differentiation
    cut_short: Bool[Array, ""]


@stage("length")
def reduce_list(
    entries: Entries | None,
    unexplained: Float[Array, " rows"],
    rows: Rows,
    sample: Sample,
    forest: Forest,
    guesses: Float[Array, " guesses"],
    alpha: ArrayLike,
    length: int,
) -> Reduced:
    """The heaviest `entries`, and the leaves that are far from them, padded to `length`.

    Each entry comes with its own spread, and takes the least guess that covers it. A leaf's support is the
    `unexplained` weight in it.
    """

    def located(entries: Entries) -> Array:
        return jax.lax.stop_gradient(sample.frame.project(entries.means))

    limit = jnp.floor((2 if sample.sigma is None else 1) * LONGEST / alpha)
    leaves = _leaf_entries(rows, sample, forest, unexplained)
    if entries is None:
        entries = leaves.only(jnp.zeros_like(leaves.valid))
    entries = dataclasses.replace(entries, sigmas=least_guess_above(guesses, entries.sigmas))
    entries = entries.heaviest(min(2 * length + 2, len(entries.valid)))
    entries = entries.only(entries.valid & (jnp.arange(len(entries.valid)) < limit))
    # A leaf that holds the inliers keeps a share LEAST_KEPT of them, so less than that is no group of its own.
    explained = (leaves.support < LEAST_KEPT * alpha) & entries.valid.any()
    usual_length = jnp.floor(LONGEST / alpha)
    kept = leaves_to_keep(located(entries), entries.sigmas, entries.valid, forest, explained, usual_length)
    whole = entries.followed_by(leaves.only(kept))
    entries = whole.heaviest(length)

    # A list that was cut short may lack the widest guess. Its widest entries then take that on.
    widest, lost = (jnp.max(each.sigmas, where=each.valid, initial=0) for each in (entries, whole))
    entries = dataclasses.replace(entries, sigmas=jnp.where(entries.sigmas >= widest, lost, entries.sigmas))
    is_group = entries.valid & (jax.lax.stop_gradient(entries.support) >= HEAVY * alpha)
    listed = Listed(located(entries), entries.sigmas, entries.valid, is_group)
    return Reduced(entries, listed, whole.valid.sum() > length)


@stage()
def as_candidates(
    reduced: Reduced,
    radii: Float[Array, " length"],
    shapes: Shapes | None,
    sample: Sample,
    forest: Forest,
    tails: Tails,
    alpha: ArrayLike,
    unmatched: ArrayLike,
) -> Candidates:
    """In the caller's units, with the status. `unmatched` says whether there are trusted rows that fit no group."""
    frame, entries = sample.frame, reduced.entries
    errors = rounding_error(reduced.listed.means)
    too_wide = entries.valid & jnp.isfinite(radii) & (radii - errors > entries.sigmas * tails.widest_radius())
    too_few = sample.sigma is None and alpha * jnp.sum(sample.weight > 0) < FEWEST_INLIERS * sample.weight.sum()
    problems = frame.problems | {
        Status.TOO_FEW_ROWS: too_few,
        Status.NO_GROUP: forest.count == 0,
        Status.UNMATCHED_TRUSTED: unmatched,
        Status.SIZE_TOO_SMALL: reduced.cut_short,
        Status.OUT_OF_STEPS: ~forest.complete | too_wide.any() | jnp.any(forest.real & jnp.isinf(forest.leaves.radius)),
    }
    radii = jnp.where(too_few | ~frame.searchable, jnp.inf, radii)
    least_spreads = errors / jnp.sqrt(frame.dim) + 1e-12 + 1e-6 * entries.thresholds  # a density needs some
    result = Candidates(
        means=entries.means * frame.unit,
        radii=jnp.where(entries.valid, radii, radii[0]) * frame.unit,
        sigmas=entries.sigmas * frame.unit,
        support=jnp.where(entries.valid, entries.support, 0),
        valid=entries.valid,
        spreads=jnp.maximum(entries.spreads, least_spreads) * frame.unit,
        thresholds=jnp.maximum(entries.thresholds, 2 * errors) * frame.unit,
        shapes=shapes and shapes.with_sphere(frame.dim).take(entries.shape),
        heavy_tails=jnp.asarray(tails.heavy),
        first_has_priority=entries.nearest[0] & entries.valid[0],
        code=first_problem(problems),
    )
    return replicate(result, sample.x)


def _leaf_entries(rows: Rows, sample: Sample, forest: Forest, unexplained: Float[Array, " rows"]) -> Entries:
    """An entry for each leaf's own mean."""
    frame, leaves, span = sample.frame, forest.leaves, sample.x.shape[1]

    def weigh(member: Array) -> Array:
        return jnp.sum(jnp.unpackbits(member, count=len(unexplained)) * unexplained)

    total_variance, dim = leaves.variance * span, jnp.minimum(frame.dim, span)
    return Entries.of(
        means=_as_average(frame.lift(leaves.mean), leaves.member, *sample.as_given(rows)),
        sigmas=leaves.sigma,
        support=jax.lax.map(weigh, leaves.member, batch_size=32),
        valid=forest.real,
        spreads=safe_sqrt(total_variance / frame.dim),
        thresholds=safe_sqrt(chi_square_cutoff(dim) * total_variance / dim),
        shape=SPHERE,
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
    return means, moved * safe_divide(jnp.ones(()), dot(marks, weight))[:, None]
