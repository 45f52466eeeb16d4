"""The search's stages, in order."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.blocks import sum_by_label
from jaxld._core.rows import Rows
from jaxld._core.sample import Sample
from jaxld._core.stage import bucket, either, is_traced, on_host, stage
from jaxld.fit.averages import Averages, average
from jaxld.fit.batch import Batch, batch_size, dequantise, take_batch
from jaxld.fit.cells import HEAVY
from jaxld.fit.checks import check
from jaxld.fit.classes import fit_classes
from jaxld.fit.gaussians import Gaussians, gaussians_of
from jaxld.fit.growth import grow, take_shapes
from jaxld.fit.merging import Overlap, Rule, join, overlap_of
from jaxld.fit.space import RANK, Space
from jaxld.fit.state import BLOCK, Fit
from jaxld.fit.units import Spheres, in_better_units

SLOTS_PER_GROUP = 5  # of the least weight: clumps of junk a quarter as heavy each get a cell
FEWEST_SLOTS = 256  # most problems need no more, and so share their programs
FEWEST_CLASSES = 32  # places for them, so that most problems share the later programs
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
    size = _batch_rows(rows, sample, share)
    slots, most_slots = _slots(share, count, size)
    least, separation = (LISTED * share, TOUCHING_CLASSES) if listing else (TESTED * share, math.inf)
    batch, tied = take_batch(sample, share, trusted, size, rows.weight is not None, key)
    batch = either(tied, lambda: dequantise(batch, key), lambda: batch)
    on_stage()

    def spheres(learn_units: ArrayLike) -> Spheres:
        space, fit = grow(batch, learn_units, slots, most_slots, key)
        overlap = overlap_of(batch, space, fit)
        owner = join(batch, space, fit, overlap, Rule(0.0, separation, 0), _singletons(fit))
        return Spheres(*check(batch, space, fit, owner), overlap, owner)

    def classes(space: Space, fit: Fit, overlap: Overlap, least: float, owner: Any, audit: Any = None) -> Gaussians:
        rule = Rule(least, separation, 0)
        owner = join(batch, space, fit, overlap, rule, owner) if least else owner
        owner = join(batch, space, fit, overlap, rule._replace(required=count), owner) if count else owner
        if audit and (found := audit(*_labelled(sample, batch, fit, owner), fit.slots)) is not None:
            fit = _with_groups(batch, fit, found)
        parent = join(batch, space, fit, overlap, rule._replace(separation=math.inf), owner) if listing else owner
        space, fit, parent = fit_classes(batch, space, fit, owner, parent, count, spherical, key)
        return gaussians_of(batch, space, fit, parent, _width(fit.cells.mass), sample.frame.dim)

    def as_spheres() -> Gaussians:
        found = classes(best.space, best.fit, best.overlap, 0.0, best.owner)
        if is_traced(best.round) and not spherical:  # both branches need arrays of one shape
            return found._replace(shapes=found.shapes.with_rank(min(RANK, batch.x.shape[1])))
        return found

    def with_shapes() -> Gaussians:
        space, fit = take_shapes(batch, best.space, best.fit, best.owner, key)
        return classes(space, fit, overlap_of(batch, space, fit), least, _singletons(fit), audit)

    has_units = sample.sigma is None and sample.frame.basis is None
    best = in_better_units(batch, spheres, is_traced((batch, key))) if has_units else spheres(False)
    on_stage()
    found = either(best.round, as_spheres, with_shapes)
    on_stage()
    averages = average(rows, sample.frame, found)
    on_stage()
    crowded = (on_host(found.mass) >= HEAVY * share).sum() >= 0.9 * most_slots
    return Groups(averages, found, batch.index, batch.weight, crowded)


def _batch_rows(rows: Rows, sample: Sample, share: float) -> int:
    wanted = batch_size(len(rows.x), share)
    return len(sample.x) if wanted == len(rows.x) else min(wanted, len(sample.x))


def _slots(share: float, count: int | None, rows: int) -> tuple[int, int]:
    """To start with, and at the most."""
    most = min(bucket(max(SLOTS_PER_GROUP / share, FEWEST_SLOTS), 2), MOST_SCORES / rows, MOST_SLOTS)
    first, most = (BLOCK * math.ceil(max(each, 2 * (count or 0)) / BLOCK) for each in (min(FEWEST_SLOTS, most), most))
    return first, most


def _width(mass: Float[Array, " slots"]) -> int:
    """Outside a trace, later stages can leave most of the free slots behind."""
    if is_traced(mass):
        return len(mass)
    return min(len(mass), bucket(max(FEWEST_CLASSES, int(np.count_nonzero(mass))), 2))


def _singletons(fit: Fit) -> Any:
    return np.arange(fit.slots, dtype=fit.label.dtype)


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
    return fit._replace(label=label, cells=fit.cells._replace(mass=sum_by_label(batch.weight, label, fit.slots)))
