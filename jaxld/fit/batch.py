"""The rows that the search sees: a batch of bounded size, with its ties spread out and its evidence counted in rows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core.keys import Draw
from jaxld._core.linalg import divide, dot, squared_norm
from jaxld._core.noise import noise
from jaxld._core.sample import Sample, draw
from jaxld._core.sharding import replicate
from jaxld._core.stage import bucket, stage
from jaxld._core.stats import quantile, sort_rows

USUAL_ROWS = 4096, 16384
ROWS_PER_GROUP = 64  # of the least weight: its mass is then known to an eighth
PILOT = 512  # rows whose columns are sorted
GOLDEN = (5**0.5 - 1) / 2  # its multiples spread most evenly round a circle
SINGLE = 0.1  # of a column's pilot rows; as many of the other rows have values that it lacks (Good and Turing)
RARE = 100  # a value that under one row in so many have is no group, and so few repeated rows can be chance


class Batch(eqx.Module):
    x: Float[Array, "rows dim"]  # less `constant`
    index: Int[Array, " rows"]  # in the sample, which lacks the trusted rows that come last
    weight: Float[Array, " rows"]  # shares of the caller's total
    evidence: Float[Array, " rows"]  # at most 1: a heavy row is no better evidence of a group than a usual one
    copies: Float[Array, ""]  # how often a row is repeated
    constant: Float[Array, " dim"]  # the value of each column that never varies; zero in the others
    varies: Bool[Array, " dim"]
    dim: Float[Array, ""]  # how many do
    median: Float[Array, " dim"]
    pilot: Float[Array, "pilot dim"]  # some rows as they were given, with each column sorted; infinite if absent
    dither: Float[Array, " dim"]  # the mean width over which ties were spread
    share: Float[Array, ""]  # the least weight of a group that must be found
    widest: Float[Array, ""]  # the most that a group may spread in any direction

    def local_scales(self) -> Float[Array, " dim"]:
        """Each column's width at its densest, which gaps between groups do not stretch."""
        windows = _gaps(self.pilot, jnp.sum(self.pilot[:, 0] < jnp.inf) // 8)
        least = jnp.where(windows > 0, windows, jnp.inf).min(0)
        return jnp.maximum(jnp.where(least < jnp.inf, least, 0), self.dither / 4)


def batch_size(rows: int, share: float) -> int:
    """All of the rows, if that is nearly as many as the search needs.

    More rows give a more accurate mean, which lighter clumps of junk can spoil, so the batch grows with them a little.
    """
    wanted = bucket(max(min(max(rows / 8, USUAL_ROWS[0]), USUAL_ROWS[1]), ROWS_PER_GROUP / share), 4)
    return rows if rows <= 1.5 * wanted else wanted


@stage("size", "weighted")
def take_batch(
    sample: Sample,
    share: ArrayLike,
    trusted: Float[Array, "trusted dim"] | None,
    size: int,
    weighted: bool,
    key: PRNGKeyArray,
) -> tuple[Batch, Bool[Array, ""]]:
    """The batch, and whether its pilot has ties.

    The finite `trusted` rows follow the sample's. They are evidence, but have no weight.
    """
    index, weight, _ = draw(sample.weight, size, key, Draw.BATCH)
    x, index, weight = replicate((sample.x[index] if size < len(sample.x) else sample.x, index, weight), sample.x)
    evidence = jnp.minimum(divide(weight, quantile(weight, weight, weight.sum() / 4) if weighted else weight), 1)
    more = x[:0] if trusted is None else trusted
    finite = jnp.isfinite(more).all(1)
    x, weight = jnp.concatenate([x, more]), jnp.pad(weight, (0, len(more)))
    evidence = jnp.concatenate([evidence, jnp.where(finite, 1, 0)])

    # Rows a golden section apart cover the batch evenly, whatever its order and whichever rows are absent.
    rank, chosen = jax.lax.top_k(evidence * (1 + np.arange(len(x)) * GOLDEN % 1), min(PILOT, len(x)))
    first, count = x[chosen[0]], jnp.argmax(jnp.append(rank <= 0, True))
    varies = jnp.where(x != first, evidence[:, None], 0).max(0) > 0
    x = jnp.where(varies, jnp.where(evidence[:, None] > 0, x, first), 0)
    pilot = sort_rows(jnp.where(rank > 0, jnp.vstack([x[chosen].T, _hashes(x[chosen])]), jnp.inf)).T
    pilot, hashes = pilot[:, :-1], pilot[:, -1]
    runs = varies & (_gaps(pilot, count // RARE) == 0)
    tied = (runs.sum(dtype=float) > 0) | (jnp.sum(jnp.diff(hashes) == 0) > count // RARE)
    widest = jnp.asarray(jnp.inf) if sample.sigma is None else sample.sigma
    dim, median = jnp.maximum(varies.sum(dtype=x.dtype), 1), jnp.where(count > 0, pilot[count // 2], 0)
    columns = jnp.where(varies, 0, first), varies, dim, median, pilot, jnp.zeros_like(first)
    batch = Batch(x, index, weight, evidence, jnp.ones(()), *columns, jnp.asarray(share, float), widest)
    return batch, tied & (sample.frame.basis is None)


def _gaps(pilot: Float[Array, "pilot dim"], places: Array) -> Float[Array, "pilot dim"]:
    """To the value so many `places` on, or one. Not positive, or not finite, past the last."""
    return pilot[(jnp.arange(len(pilot)) + jnp.maximum(places, 1)) % len(pilot)] - pilot


@stage()
def dequantise(batch: Batch, key: PRNGKeyArray) -> Batch:
    """Spread each tied value over the wider gap to its neighbours, so that a point of a lattice is not a group."""

    def gaps(column: Array, values: Array) -> Array:
        rises = jnp.pad(jnp.nan_to_num(jnp.diff(values), nan=0, posinf=0), 1)
        first, end = (jnp.searchsorted(values, values, side) for side in ("left", "right"))
        widths = jnp.where(end - first > 1, jnp.maximum(rises[first], rises[end]), 0)
        place, seen = jnp.searchsorted(values, column), values < jnp.inf
        # Where nearly all values are tied, the column is a lattice, and so are the tails that the pilot hardly saw.
        lattice = jnp.sum(seen & (widths == 0)) < SINGLE * seen.sum()
        step = jnp.where(lattice, jnp.min(widths, where=widths > 0, initial=jnp.inf), 0)
        return jnp.maximum(jnp.where(values[place] == column, widths[place], 0), step)

    pilot = batch.pilot
    width = jnp.minimum(jax.vmap(gaps, 1, 1)(batch.x, pilot), batch.widest)
    x = batch.x + width * (noise(key, width.shape) - 0.5)

    # Equal rows are copies, and not chance, if each column's ties are about as many as the rows' own.
    present = batch.evidence > 0
    hashes = jnp.sort(jnp.where(present, _hashes(batch.x), jnp.inf))
    rows, seen = present.sum(dtype=x.dtype), jnp.sum(pilot[:, 0] < jnp.inf, dtype=x.dtype)
    distinct = 1 + jnp.sum((hashes[1:] > hashes[:-1]) & (hashes[1:] < jnp.inf), dtype=x.dtype)
    values = 1 + jnp.sum((pilot[1:] > pilot[:-1]) & (pilot[1:] < jnp.inf), axis=0, dtype=x.dtype).max()
    expected = distinct * (1 - (1 - seen / rows) ** (rows / distinct))
    copies = jnp.where((values > expected / 2) & (batch.dim > 2), rows / distinct, 1)
    return dataclasses.replace(batch, x=x, evidence=batch.evidence / copies, copies=copies, dither=width.mean(0))


def _hashes(x: Float[Array, "rows dim"]) -> Float[Array, " rows"]:
    return dot(x, jnp.asarray(np.sin(np.arange(1.0, x.shape[1] + 1) ** 2), x.dtype))


def compare_mates(
    summarise: Callable[[Float[Array, "run run"], Int[Array, " run"]], Any],
    batch: Batch,
    label: Int[Array, " rows"],
    offsets: Float[Array, "rows dim"],
    run: int,
    turn: ArrayLike,
) -> tuple[Int[Array, " most"], Any]:
    """The rows in order of label; and for each `run` of them, a summary of the cosines between their `offsets`.

    `summarise` also gets their labels, and gives a value for each row. Each turn has new runs.
    """
    rows = len(label)
    shuffled = jnp.add(np.random.default_rng(0).permutation(rows), turn) % rows
    keys = jnp.where(batch.evidence > 0, label, -1)[shuffled] * rows + jnp.arange(rows)
    order = shuffled[jnp.sort(keys, stable=False)[rows % run :] % rows]  # far faster than a key and its index
    signs = offsets * jnp.where(batch.evidence > 0, jax.lax.rsqrt(squared_norm(offsets) + 1e-30), 0)[:, None]

    def for_run(mates: Array) -> Any:
        return summarise(dot(signs[mates], signs[mates].T), label[mates])

    summaries = jax.lax.map(for_run, order.reshape(-1, run))
    return order, jax.tree.map(jnp.ravel, summaries)
