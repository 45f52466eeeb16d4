"""The search's steps, in order. They make one program, the same eagerly, under `jit` and `vmap`, and on any device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.blocks import sum_by_label
from jaxld._core.keys import Draw
from jaxld._core.linalg import Anchored, dot, max_and_argmax
from jaxld._core.rows import Rows
from jaxld._core.sample import Frame, Sample, draw
from jaxld._core.sharding import replicate
from jaxld._core.stage import bucket, stage
from jaxld.search.averages import Averages, average
from jaxld.search.background import KINDS, Background, fills_the_box, scattered_scores
from jaxld.search.components import Components, components_of
from jaxld.search.count import with_count
from jaxld.search.found import Found
from jaxld.search.gaussians import Fit, fit_gaussians
from jaxld.search.merging import HEAVY, Limits, merge
from jaxld.search.pieces import PIECE, Groups, join_into_pieces
from jaxld.search.prepare import prepare
from jaxld.search.space import Projection, Space, project, whiten
from jaxld.search.spheres import cover_with_spheres, fit_spheres
from jaxld.search.table import RANK, Table

USUAL_ROWS = 4096, 16384  # in the batch that is searched
ROWS_PER_COMPONENT = 64  # of the least weight: its mass is then known to an eighth
SPHERES_PER_COMPONENT = 4  # so that clumps of junk a third as heavy each get one
FEWEST_SLOTS = 256, 64  # for spheres and for pieces; most tables need no more, and so share a program
MOST_COMPONENTS = 4096  # linkage compares all pairs
MOST_SCORES = 2**28  # slots times rows, which is a gigabyte
PATIENCE = 5  # of the last EM with a required count: groups that the test would join overlap, and EM is then slow
MERGES = 2  # EM after the first removes most dips that were chance


class _Classes(NamedTuple):
    label: Int[Array, " rows"]  # past the last slot for junk
    usable: Bool[Array, " rows"]  # false for rows that are junk for good
    space: Space
    fit: Fit


class _Searched(NamedTuple):
    components: Components
    label: Int[Array, " rows"]
    clump_weight: Float[Array, " rows"]
    median: Float[Array, " dim"]


def batch_size(rows: int, share: float, count: int | None = None) -> int:
    """All of the rows, if that is nearly as many as the search needs.

    More rows give a more accurate mean, which lighter clumps of junk can spoil, so the batch grows with them a little.
    """
    wanted = max(min(max(rows / 8, USUAL_ROWS[0]), USUAL_ROWS[1]), ROWS_PER_COMPONENT * max(1 / share, count or 0))
    wanted = bucket(min(wanted, MOST_SCORES / (4 * (count or 1))), 4)
    return rows if rows <= 1.5 * wanted else wanted


def search(
    rows: Rows, sample: Sample, share: float, key: PRNGKeyArray, count: int | None = None, *, clumpy: bool = False
) -> Found:
    """The components of weight `share` or more, or exactly `count` of them; and lighter ones that lie beside them.

    Rows that are `clumpy` may be mostly clumps of junk, and get twice the spheres.
    """
    size = batch_size(len(rows.x), share, count)
    whole = size == len(rows.x) or len(sample.x) <= 1.5 * size
    batch, index = (sample, jnp.arange(len(sample.x))) if whole else _subsample(sample, size, key)
    room = min(MOST_SCORES // len(batch.x), MOST_COMPONENTS, len(batch.x) // 2)
    pieces = max(min(bucket(1 / (PIECE * share), 2), room // 2), FEWEST_SLOTS[1], count or 0)
    spheres = max(min((1 + clumpy) * bucket(max(SPHERES_PER_COMPONENT / share, FEWEST_SLOTS[0]), 2), room), pieces)

    learn_units = sample.sigma is None and sample.frame.basis is None
    options = {"spheres": spheres, "pieces": pieces, "count": count}
    searched = _search(batch.x, batch.weight, share, sample.sigma, learn_units, rows.dim, key, **options)
    averages, components, crowded = _last_pass(rows, sample.frame, searched.components, pieces)
    return Found(averages, components, batch, index, searched.label, searched.clump_weight, searched.median, crowded)


@stage("size")
def _subsample(sample: Sample, size: int, key: PRNGKeyArray) -> tuple[Sample, Int[Array, " size"]]:
    index, weight, _ = draw(sample.weight, size, key, Draw.BATCH)
    return sample.subsample(index, weight), index


@stage("spheres", "pieces")
def _search(
    x: Float[Array, "rows dim"],
    weight: Float[Array, " rows"],
    share: ArrayLike,
    sigma: ArrayLike | None,
    learn_units: ArrayLike,
    dim: ArrayLike,
    key: PRNGKeyArray,
    spheres: int,
    pieces: int,
    count: ArrayLike | None,
) -> _Searched:
    """`dim` is the number of the caller's columns. There are so many slots for `spheres` and for `pieces`."""
    x, weight = replicate((x, weight), x)
    limits = Limits(0 if count is None else count, jnp.inf if sigma is None else sigma)
    table = prepare(x, weight / share, limits.sigma, key)
    background = Background.of(table)
    table, sphere, _ = cover_with_spheres(table, background, learn_units, spheres, key)
    projection = project(table, table.evidence * (sphere >= KINDS), key)
    label = _label_pieces(table, projection, sphere, spheres, pieces)

    def refit(classes: _Classes, patience: Array) -> _Classes:
        members, usable = (classes.label == jnp.arange(pieces)[:, None]) * table.evidence, classes.usable
        if x.shape[1] > RANK:
            uniform = fills_the_box(x, members) & (table.dim > RANK)
            members, usable = members * ~uniform[:, None], usable & ~jnp.append(uniform, False)[classes.label]
        space = whiten(table, projection, members)
        scattered = scattered_scores(table, space.dim)
        fit = fit_gaussians(projection, space, members, table.evidence * usable, scattered, background, patience)
        score, label = max_and_argmax(fit.gaussians.scores)
        return _Classes(jnp.where(usable & (score > fit.junk_score), label, pieces), usable, space, fit)

    def regroup(classes: _Classes) -> _Classes:
        label, usable, space, fit = classes
        groups = Groups.of(fit.gaussians.scores, label, table, space.dim)
        groups = merge(table, projection, space, groups, label, limits)
        new = groups.renumbered(label, pieces)
        usable &= (label == pieces) | (new < pieces)
        if count is not None:
            new = with_count(table, new, jnp.maximum(jnp.sum(groups.mass >= HEAVY), 1), count, pieces, key)
        return classes._replace(label=new, usable=usable)

    def one_round(turn: Array, classes: _Classes) -> _Classes:  # a loop, so that EM is compiled once
        patience = jnp.where(turn == MERGES, 1 if count is None else PATIENCE, 1)
        return refit(jax.lax.cond(turn > 0, regroup, lambda unchanged: unchanged, classes), patience)

    usable = (sphere < KINDS) | (label < pieces)  # a light group that touches no other is junk for good
    blank = Space.blank(projection), Fit.blank(pieces, projection)
    label, usable, space, fit = jax.lax.fori_loop(0, 1 + MERGES, one_round, _Classes(label, usable, *blank))
    clump = jnp.where(usable, spheres, sphere)
    components = components_of(table, projection, space, fit, label, clump, spheres, dim)
    clump_weight = jnp.where(usable, weight, sum_by_label(weight, clump, spheres)[clump])
    return _Searched(components, label, clump_weight, median=table.origin + table.median * table.units)


def _label_pieces(
    table: Table, projection: Projection, sphere: Int[Array, " rows"], spheres: int, pieces: int
) -> Array:
    """Each row's piece, heaviest first. Spheres' overlap is measured along the axes, where the noise is least."""
    label = jnp.where(sphere >= KINDS, sphere, spheres)
    evidence = table.evidence * (sphere >= KINDS)
    along = Anchored.at(dot(projection.basis, table.median), projection.along)
    fitted = fit_spheres(along, evidence, sphere, spheres, projection.rank, jnp.inf)
    scores = fitted.scores(along, jnp.arange(spheres), projection.rank)
    groups = join_into_pieces(Groups.of(scores, label, table, projection.rank), table.least_rows)
    return groups.renumbered(label, pieces)


@stage("pieces")
def _last_pass(
    rows: Rows, frame: Frame, components: Components, pieces: int
) -> tuple[Averages, Components, Bool[Array, ""]]:
    """The averages and components in the caller's columns, without the clumps; and whether they fill their slots."""
    centres, shapes = frame.lift(components.centres), frame.lift_shapes(components.shapes)
    components = components._replace(centres=centres, shapes=shapes)
    averages = jax.tree.map(lambda field: field[:pieces], average(rows, frame, components))
    return averages, components.first(pieces), jnp.mean(components.mass[:pieces] >= HEAVY) >= 0.9
