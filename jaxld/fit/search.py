"""The search's stages, in order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.result import is_traced
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.stage import bucket, stage
from jaxld.fit.averages import Averages, average
from jaxld.fit.batch import Batch, batch_size, dequantise, take_batch
from jaxld.fit.cells import HEAVY
from jaxld.fit.checks import check
from jaxld.fit.classes import fit_classes
from jaxld.fit.em import BLOCK, Fit
from jaxld.fit.gaussians import Gaussians
from jaxld.fit.growth import grow, take_shapes
from jaxld.fit.merging import Rule, join
from jaxld.fit.space import RANK, Space

SLOTS_PER_GROUP = 5  # of the least weight: clumps of junk a quarter as heavy each get a cell
FEWEST_SLOTS = 256  # free slots cost next to nothing
MOST_SLOTS = 4096  # merging compares all pairs
MOST_SCORES = 2**28  # cells times rows, which is a gigabyte
# Among shapes, a group under this share of the least weight is taken for part of a class, and joins without a test.
TESTED = 0.95  # min_weight is about half the smallest class
LISTED = 0.75  # alpha may be the class's own weight, and a batch may show two deviations less
TOUCHING_CLASSES = 3.2  # deviations apart; the two halves of one Gaussian are 2.65


class Groups(NamedTuple):
    """What the search found, heaviest first. Free slots have zero mass."""

    averages: Averages
    classes: Gaussians
    indices: Int[Array, " batch"]  # the rows of the sample that `classes.label` is about
    weight: Float[Array, " batch"]
    crowded: Bool[Array, ""]  # whether heavy groups fill the slots, so that more may have gone unseen


class _Spheres(NamedTuple):
    space: Space
    fit: Fit
    round: Bool[Array, ""]
    owner: Int[Array, " cells"]
    likelihood: Float[Array, ""]


def search(
    rows: Rows,
    sample: Sample,
    share: float,
    key: PRNGKeyArray,
    *,
    count: int | None = None,
    spherical: bool = False,
    listing: bool = False,
    trusted: Float[Array, "trusted dim"] | None = None,
    audit: Callable[[Sample, Int[Array, " rows"], int], Int[Array, " rows"] | None] | None = None,
    on_stage: Callable[[], object] = lambda: None,
) -> Groups:
    """The groups of weight `share` or more, and the lighter ones that must be kept out of them.

    Args:
        rows, sample: the caller's rows, and the working copy.
        share: the least weight of a group that must be found.
        key: a JAX random key.
        count: the number of heavy groups, if valleys are not to decide it.
        spherical: end with spheres in the given units.
        listing: keep touching groups apart even without a valley. `Gaussians.parent` then says which lack one.
        trusted: rows of one group, which is to come first; NaN where there are fewer.
        audit: given rows and their labels among so many groups with shapes, it may number rows to form new ones.
        on_stage: called after each of four stages.
    """
    keys, size = list(jax.random.split(key, 4)), _batch_rows(rows, sample, share)
    slots = _slots(share, count, size)
    least, separation = (LISTED * share, TOUCHING_CLASSES) if listing else (TESTED * share, math.inf)
    batch, pilot, tied = take_batch(sample, share, trusted, size, keys[0])
    batch = _either(tied, lambda: dequantise(batch, pilot, keys[1]), lambda: batch)
    on_stage()

    def spheres(learn_units: ArrayLike) -> _Spheres:
        fit, space, likelihood = grow(batch, learn_units, slots, jax.random.clone(keys[2]))
        if not is_traced(likelihood):
            fit = _packed(fit, _width(fit.cells.counts, max(128, 2 * (count or 0))))
        owner = join(batch, space, fit, Rule(0.0, separation, 0), _singletons(fit))
        return _Spheres(*check(batch, space, fit, owner), owner, likelihood)

    def classes(space: Space, fit: Fit, least: float, owner: Any, audit: Any = None) -> Gaussians:
        rule = Rule(least, separation, count or 0)
        owner = join(batch, space, fit, rule, owner) if count or least else owner
        if audit and (found := audit(*_labelled(sample, batch, fit, owner), fit.slots)) is not None:
            fit = _with_groups(batch, fit, found)
        parent = join(batch, space, fit, rule._replace(separation=math.inf), owner) if listing else owner
        return fit_classes(batch, space, fit, owner, parent, count, spherical, trusted is not None, sample.frame.dim)

    def as_spheres() -> Gaussians:
        found = classes(best.space, best.fit, 0.0, best.owner)
        if is_traced(best.round) and not spherical:  # both branches need arrays of one shape
            return found._replace(shapes=found.shapes.with_rank(min(RANK, batch.x.shape[1])))
        return found

    def with_shapes() -> Gaussians:
        return classes(*take_shapes(batch, best.space, best.fit, keys[3]), least, _singletons(best.fit), audit)

    has_units = sample.sigma is None and sample.frame.basis is None
    best = _in_better_units(spheres, is_traced((batch, key))) if has_units else spheres(False)
    on_stage()
    found = _either(best.round, as_spheres, with_shapes)
    on_stage()
    found, averages = average(rows, sample.frame, found, _width(found.mass, 32))
    on_stage()
    return Groups(averages, found, batch.index, batch.weight, _is_crowded(found.mass, share, slots))


def _batch_rows(rows: Rows, sample: Sample, share: float) -> int:
    wanted = batch_size(len(rows.x), share)
    return len(sample.x) if wanted == len(rows.x) else min(wanted, len(sample.x))


def _slots(share: float, count: int | None, rows: int) -> int:
    wanted = min(bucket(max(SLOTS_PER_GROUP / share, FEWEST_SLOTS), 2), MOST_SCORES / rows, MOST_SLOTS)
    return BLOCK * math.ceil(max(wanted, 2 * (count or 0)) / BLOCK)


def _in_better_units(spheres: Callable[[ArrayLike], _Spheres], traced: bool) -> _Spheres:
    """Learned units compete with the given ones, unless spheres in those explain the rows already."""

    def compete(best: _Spheres, learn_units: ArrayLike) -> _Spheres:
        new = spheres(learn_units)
        return _either(new.likelihood > best.likelihood, lambda: new, lambda: best)

    if not traced:
        return given if (given := spheres(False)).round else compete(given, True)

    def attempt(state: tuple[_Spheres, Array]) -> tuple[_Spheres, Array]:  # a loop, so that it is compiled once
        return compete(state[0], state[1] > 0), state[1] + 1

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(spheres, False))._replace(likelihood=jnp.asarray(-jnp.inf))
    return jax.lax.while_loop(lambda state: ~state[0].round & (state[1] < 2), attempt, (blank, jnp.zeros((), int)))[0]


@stage()
def _is_crowded(mass: Array, share: ArrayLike, slots: ArrayLike) -> Bool[Array, ""]:
    return jnp.sum(mass >= HEAVY * share) >= 0.9 * slots


def _either(condition: Bool[Array, ""], if_so: Callable[[], Any], if_not: Callable[[], Any]) -> Any:
    """Outside a trace, the branch that is not taken is never compiled."""
    return jax.lax.cond(condition, if_so, if_not) if is_traced(condition) else if_so() if condition else if_not()


def _width(counts: Float[Array, " slots"], least: int) -> int:
    """Outside a trace, later stages can leave most of the free slots behind."""
    if is_traced(counts):
        return len(counts)
    return min(len(counts), bucket(max(least, sum(count > 0 for count in counts.tolist()))))


def _singletons(fit: Fit) -> Any:
    return np.arange(fit.slots, dtype=fit.label.dtype)


@stage("width")
def _packed(fit: Fit, width: int) -> Fit:
    count, order = jax.lax.top_k(fit.cells.counts, width)
    place = jnp.full(fit.slots + 1, width).at[order].set(jnp.where(count > 0, jnp.arange(width), width))
    cells, scores = jax.tree.map(lambda table: table[order], (fit.cells, fit.scores))
    return fit._replace(cells=cells, scores=scores, label=place[fit.label])


@stage()
def _labelled(
    sample: Sample, batch: Batch, fit: Fit, owner: Int[Array, " cells"]
) -> tuple[Sample, Int[Array, " rows"]]:
    return sample.subsample(batch.index, batch.weight), jnp.append(owner, fit.slots)[fit.label]


@stage()
def _with_groups(batch: Batch, fit: Fit, found: Int[Array, " rows"]) -> Fit:
    """Each new group takes a free slot, while there is one."""
    free = jnp.nonzero(fit.cells.counts == 0, size=fit.slots, fill_value=-1)[0]
    label = jnp.where((found >= 0) & (free[found] >= 0), free[found], fit.label)
    return fit._replace(label=label, cells=fit.cells._replace(mass=jax.ops.segment_sum(batch.weight, label, fit.slots)))
