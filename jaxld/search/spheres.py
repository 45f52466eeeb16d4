"""Step 2: cover the rows with many small spherical Gaussians, by hard EM.

Each row is scored with itself left out of its own sphere, so a sphere survives only if it predicts new rows. A sphere's
prior is its count, so the larger of two spheres on one Gaussian drains the other, and none has to be pruned. Between
rounds of EM, empty slots are seeded on the neighbourhoods of poorly explained rows.

Labels number the slots, of which the first `KINDS` are the background's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import Anchored, dot, max_and_argmax, rounding_error, squared_distances, squared_norm
from jaxld._core.noise import hashed_uniform
from jaxld.search.background import KINDS, SLABS, Background, scattered_scores
from jaxld.search.table import Table
from jaxld.search.units import first_units, scales_within

ROUNDS = 6  # of seeding
STEPS, LAST_STEPS = 4, 10  # of EM after each round, and after the last
FEWEST_ROWS = 3  # in a sphere: with one left out, the others must still show a spread
SEED_ROWS = 4, 48  # few rows find a clump of junk, and many see through the noise of many columns
WIDENING = 2  # a new sphere may be about so many times as wide as one that it takes rows from
FINEST = 64  # a large class is covered by spheres of at least one part in so many of the rows
BLOCK = 64  # spheres that are scored together
UNIFORM_HEAD_START = 0.3  # of the most that uniform junk can be; from nothing, hard EM would never let it grow


class Spheres(NamedTuple):
    """A row at squared distance s from a sphere's centre has the log prior times density `height - slope * s`."""

    counts: Float[Array, " slots"]
    centres: Float[Array, "slots dim"]
    heights: Float[Array, " slots"]  # minus infinity for a slot with too few rows
    slopes: Float[Array, " slots"]
    label: Int[Array, " rows"]
    own_scores: Float[Array, " rows"]  # each row's under its own sphere, with itself left out

    def scores(self, rows: Anchored, slots: Int[Array, " some"], dim: Array) -> Float[Array, "some rows"]:
        """Every row's, under the spheres in these `slots`. This costs what a step of k-means does."""
        heights, slopes = self.heights[slots, None], self.slopes[slots, None]
        smallest = jnp.where(heights > -jnp.inf, 32 * dim / slopes, jnp.inf)[:, 0]  # for errors of a few percent
        scores = heights - slopes * squared_distances(self.centres[slots], rows, smallest)
        return jnp.where(self.label == slots[:, None], self.own_scores, scores)


class Cover(NamedTuple):
    table: Table  # in the units that were learned, and with its missing values filled from the spheres
    label: Int[Array, " rows"]
    scores: Float[Array, " rows"]  # each row's log count times density

    @classmethod
    def of_one_sphere(cls, table: Table) -> "Cover":
        return cls(table, jnp.full(len(table.y), KINDS, int), jnp.zeros(len(table.y)))


class _Assignment(NamedTuple):
    label: Int[Array, " rows"]
    score: Float[Array, " rows"]
    offsets: Float[Array, "rows dim"]  # from the centre that each row had before


def cover_with_spheres(
    table: Table, background: Background, learn_units: ArrayLike, slots: int, key: PRNGKeyArray
) -> Cover:
    """A cover that learns the columns' units, or one that keeps the given ones if most rows are likelier in it.

    By their summed likelihoods, a few rows of wide junk could choose the units.
    """
    start = first_units(table, learn_units)

    def attempt(number: Array, best: Cover) -> Cover:
        learns = start.learns & (number == 0)
        cover = _cover(table.rescaled(jnp.where(learns, start.standardising, 1)), background, learns, slots, key)
        wins = (number == 0) | (dot(table.evidence, jnp.sign(cover.scores - best.scores)) > 0)
        return jax.lax.cond(wins, lambda: cover, lambda: best)

    return jax.lax.fori_loop(0, 1 + start.differs, attempt, Cover.of_one_sphere(table))


def _cover(table: Table, background: Background, learns_units: Array, slots: int, key: PRNGKeyArray) -> Cover:
    def one_round(turn: Array, cover: Cover) -> Cover:
        table, last = cover.table, turn == ROUNDS
        rows = Anchored.at(table.median, table.y)
        steps = jnp.where(turn == 0, 1, jnp.where(last, LAST_STEPS, STEPS))
        found = _hard_em(table, background, rows, cover.label, slots, steps)
        uniform = hashed_uniform(key, table.mass.shape, 3 + turn)
        label = jax.lax.cond(last, lambda: found.label, lambda: _seed(table, rows, found, slots, uniform))
        filled = jnp.where(table.missing, table.y - found.offsets, table.y)  # with the sphere's centre
        scales = scales_within(found.offsets, table.evidence * (found.label >= KINDS), table.varies)
        table = table._replace(y=filled).rescaled(jnp.where(learns_units & (turn > 0) & ~last, scales, 1))
        return Cover(table, label, found.score)

    return jax.lax.fori_loop(0, ROUNDS + 1, one_round, Cover.of_one_sphere(table))


def fit_spheres(
    rows: Anchored,
    evidence: Float[Array, " rows"],
    label: Int[Array, " rows"],
    slots: int,
    dim: Array,
    most_prior: ArrayLike,
) -> Spheres:
    """A sphere's prior stops growing at `most_prior` rows, or one sphere would swallow classes that overlap."""
    sums = sum_by_label(evidence[:, None] * jnp.c_[rows.points, jnp.ones_like(evidence)], label, slots)
    centres = sums[:, :-1] / (sums[:, -1:] + 1e-9)
    own_squares = squared_norm(rows.points - centres[label])
    scatter = sum_by_label(evidence * own_squares, label, slots)
    alive, counts, blur = sums[:, -1] >= FEWEST_ROWS, jnp.maximum(sums[:, -1], FEWEST_ROWS), rounding_error(centres)

    def predictive(count: Array, scatter: Array, blur: Array) -> tuple[Array, Array]:
        """The height and slope for a new row."""
        variance = (scatter / (count - 1) + blur**2 + 1e-24) / dim
        variance *= (1 + 1 / count) * (1 + 2 / (dim * (count - 1)))  # for the errors of the mean and of itself
        log_prior = jnp.log(jnp.minimum(count, most_prior)) - 4 / count  # a handful of rows can be close by chance
        return log_prior - dim / 2 * jnp.log(2 * jnp.pi * variance), 0.5 / variance

    heights, slopes = predictive(counts, scatter, blur)

    # Without the row, its sphere's centre is farther from it by the factor `growth`.
    growth = counts[label] / (counts[label] - evidence)
    others_scatter = jnp.maximum(scatter[label] - evidence * growth * own_squares, 1e-3 * scatter[label])
    height, slope = predictive(counts[label] - evidence, others_scatter, blur[label])
    own_scores = jnp.where(alive[label], height - slope * own_squares * growth**2, -jnp.inf)
    return Spheres(sums[:, -1], centres, jnp.where(alive, heights, -jnp.inf), slopes, label, own_scores)


def _hard_em(
    table: Table, background: Background, rows: Anchored, label: Int[Array, " rows"], slots: int, steps: Array
) -> _Assignment:
    scattered = scattered_scores(table, table.dim)
    head_start = UNIFORM_HEAD_START * background.most_uniform
    surely_room = background.most_uniform - SLABS  # any rows at all put one in each end slab
    most_prior = jnp.maximum(table.least_rows, table.evidence.sum() / FINEST)

    def step(_: Array, last: _Assignment) -> _Assignment:
        spheres = fit_spheres(rows, table.evidence, last.label, slots, table.dim, most_prior)
        live = (spheres.heights > -jnp.inf) & (jnp.arange(slots) >= KINDS)
        order = jax.lax.top_k(live.astype(float), slots)[1]

        def try_block(number: Array, best: _Assignment) -> _Assignment:
            """Most slots are empty, so the live ones are scored a block at a time."""
            block = order[jnp.minimum(number * BLOCK + jnp.arange(BLOCK), live.sum() - 1)]
            score, place = max_and_argmax(spheres.scores(rows, block, table.dim))
            label = jnp.where(score > best.score, block[place], best.label)
            return best._replace(label=label, score=jnp.maximum(score, best.score))

        uniform = background.uniform_score(jnp.minimum(spheres.counts[1] + head_start, surely_room))
        offsets = table.y - spheres.centres[last.label]
        as_junk = _Assignment((uniform > scattered).astype(int), jnp.maximum(scattered, uniform), offsets)
        return jax.lax.fori_loop(0, -(-live.sum() // BLOCK), try_block, as_junk)

    return jax.lax.fori_loop(0, steps, step, _Assignment(label, table.mass, table.y))


def _seed(
    table: Table, rows: Anchored, found: _Assignment, slots: int, uniform: Float[Array, " rows"]
) -> Int[Array, " rows"]:
    """New labels, in which empty slots take the neighbourhoods of randomly chosen, poorly explained rows."""
    label, score, evidence = found.label, found.score, table.evidence
    terms = jnp.stack([jnp.ones_like(score), score, score**2, squared_norm(found.offsets)], axis=1)
    sums = sum_by_label(evidence[:, None] * terms, label, slots)
    count, total, squares, scatter = sums[label].T
    shortfall = (total - count * score) * jax.lax.rsqrt(jnp.maximum(count * squares - total**2, 1e-6))  # in deviations
    size = count / table.least_rows + 1e-9  # a heavy sphere may hide a component, and a light one cannot
    odds = jnp.where(label < KINDS, 3, jnp.minimum(size, 3) / jnp.sqrt(size) * jnp.exp(jnp.clip(shortfall, 0, 3)))
    seeds = jax.lax.top_k(evidence * odds / -jnp.log(uniform), slots // 2)[1]  # draws without replacement
    minus_count, free = jax.lax.top_k(jnp.where(jnp.arange(slots) < KINDS, -jnp.inf, -sums[:, 0]), len(seeds))

    # A seed leaves alone the rows of far tighter spheres. In many columns those can be nearer than its own group.
    to_seeds = squared_distances(table.y[seeds], rows)
    eligible = (to_seeds * count <= 2 * WIDENING**2 * scatter) & (evidence > 0)
    nearness = jnp.where(eligible, -to_seeds, -jnp.inf)
    fewest, most = SEED_ROWS
    largest = jnp.clip(table.least_rows, fewest + 1, most)
    sizes = fewest * (largest / fewest) ** jnp.minimum(1.5 * uniform[: len(seeds)], 1)
    cutoff = jnp.take_along_axis(jax.lax.top_k(nearness, most)[0], sizes.astype(int)[:, None] - 1, axis=1)
    taken = (nearness >= cutoff) & eligible & (-minus_count[:, None] < FEWEST_ROWS)
    # A row that several seeds want goes to the one with the tightest neighbourhood.
    tightest, seed = max_and_argmax(jnp.where(taken, jnp.maximum(cutoff, -1e30), -jnp.inf))
    return jnp.where(tightest > -jnp.inf, free[seed], label)
