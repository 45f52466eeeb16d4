"""Pieces: small spherical models that together explain the rows, junk included.

A piece is a Student-t whose tails are heavy in few dimensions, as measured classes' are, and nearly Gaussian in many.
Pieces sit in fixed slots, live ones first, and are visited in blocks, so work follows the live count.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._linalg import divide, dot, squared_distances, squared_norm
from jaxld._sharding import cache_rows

BLOCK = 32
HEAVY = 0.7  # a group of weight alpha is expected to show at least this share of it


class Pieces(eqx.Module):
    centre: Float[Array, "slots dim"]
    variance: Float[Array, " slots"]  # per coordinate
    mass: Float[Array, " slots"]  # zero in a free slot

    @classmethod
    def empty(cls, slots: int, dim: int) -> "Pieces":
        return cls(jnp.zeros((slots, dim)), jnp.ones(slots), jnp.zeros(slots))

    @classmethod
    def of(cls, mass: Array, centre: Array, variance: Array) -> "Pieces":
        """From moments. No variance is smaller than the centre's own rounding error."""
        rounding = (2 * jnp.finfo(centre.dtype).eps) ** 2 * squared_norm(centre) / centre.shape[-1]
        return cls(centre, jnp.maximum(variance, rounding + 1e-24), mass)

    @property
    def dim(self) -> int:
        return self.centre.shape[-1]

    @property
    def slots(self) -> int:
        return len(self.mass)

    @property
    def height(self) -> Float[Array, " slots"]:
        """The log density at the centre, up to a constant."""
        return jnp.log(self.mass) - self.dim / 2 * jnp.log(self.variance)

    @property
    def end(self) -> Int[Array, ""]:
        """One past the last live slot."""
        return jnp.max(jnp.where(self.mass > 0, jnp.arange(self.slots) + 1, 0))

    def __getitem__(self, index: Any) -> "Pieces":
        return jax.tree.map(lambda field: field[index], self)

    def put(self, index: Any, other: "Pieces") -> "Pieces":
        """With `other` in the slots `index`. Slots that do not exist are skipped."""
        return jax.tree.map(lambda mine, theirs: mine.at[index].set(theirs, mode="drop"), self, other)

    def only(self, keep: Bool[Array, " slots"]) -> "Pieces":
        return Pieces(self.centre, self.variance, jnp.where(keep, self.mass, 0))

    def packed(self) -> "Pieces":
        return self[jnp.argsort(-self.mass)]

    def extended(self, other: "Pieces") -> "Pieces":
        """With as many of `other`'s live pieces as fit after its own."""
        live = other.mass > 0
        return self.put(jnp.where(live, self.end + jnp.cumsum(live) - 1, self.slots), other)

    def distances(self, x: Float[Array, "rows dim"]) -> Float[Array, "slots rows"]:
        """Squared, and meaningless for free slots."""
        return squared_distances(jnp.where(self.mass[:, None] > 0, self.centre, self.centre[0]), x)


def fold_blocks(update: Callable[[Any, Array, Pieces], Any], start: Any, pieces: Pieces) -> Any:
    """Run `update(carry, slots, block)` over the blocks that hold live pieces."""

    def step(i: Array, carry: Any) -> Any:
        slots = i * BLOCK + jnp.arange(BLOCK)
        return update(carry, slots, pieces[slots])

    return jax.lax.fori_loop(0, (pieces.end + BLOCK - 1) // BLOCK, step, start)


def gate(dim: int) -> float:
    """The squared distance, in variances, that holds a Gaussian's rows: five deviations, and at least 1.5 means."""
    return dim * max((1 - 2 / (9 * dim) + 5 * (2 / (9 * dim)) ** 0.5) ** 3, 1.5)


class Shape(NamedTuple):
    """A piece's degrees of freedom, and the squared distance, in variances, past which it explains nothing."""

    freedom: float
    reach: float

    @classmethod
    def usual(cls, dim: int) -> "Shape":
        # The reach is well beyond `gate`, or a piece on rows of uneven length would shrink onto the shortest.
        return cls(max(4, 2 * dim), gate(dim) + 2 * dim)

    @classmethod
    def generous(cls, dim: int) -> "Shape":
        return cls(cls.usual(dim).freedom, 9 * gate(dim))

    @classmethod
    def gaussian(cls, dim: int) -> "Shape":
        return cls(200 * dim, 1e30)


def _log_density(block: Pieces, x: Array, shape: Shape) -> tuple[Array, Array]:
    """Each piece's weighted log density at each row, up to a constant; and squared distances in variances."""
    scaled, dim = block.distances(x) / block.variance[:, None], block.dim
    density = block.height[:, None] - (shape.freedom + dim) / 2 * jnp.log(1 + scaled / shape.freedom)
    within = scaled <= shape.reach
    return jnp.where(within, density, -jnp.inf), jnp.where(within, scaled, 0)


def _over_block(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Reduce over a block's slots by halving, which on CPU is ten times faster than a reduction over the first axis."""
    while len(values) > 1:
        values = combine(*jnp.split(values, 2))
    return values[0]


def assign(
    pieces: Pieces, x: Float[Array, "rows dim"], shape: Callable[[int], Shape] = Shape.usual
) -> Int[Array, " rows"]:
    """The slot that explains each row best, or `pieces.slots` if no piece reaches it."""

    def for_rows(x: Array) -> Array:
        def update(best: tuple[Array, Array], slots: Array, block: Pieces) -> tuple[Array, Array]:
            density, _ = _log_density(block, x, shape(pieces.dim))
            top = _over_block(jnp.maximum, density)
            slot = _over_block(jnp.minimum, jnp.where(density >= top, slots[:, None], slots[-1]))
            return jnp.maximum(top, best[0]), jnp.where(top > best[0], slot, best[1])

        return fold_blocks(update, (jnp.full(len(x), -jnp.inf), jnp.full(len(x), pieces.slots)), pieces)[1]

    return jax.lax.map(for_rows, x.reshape(-1, cache_rows(x), pieces.dim)).ravel()


def row_mass(weight: Float[Array, " rows"]) -> Float[Array, ""]:
    """The weight of a typical row."""
    return divide(weight.sum(), jnp.sum(weight > 0).astype(weight.dtype))


def refit(
    pieces: Pieces,
    x: Float[Array, "rows dim"],
    weight: Float[Array, " rows"],
    shape: Callable[[int], Shape] = Shape.usual,
) -> Pieces:
    """One EM step. A piece with under two and a half rows is freed."""
    dim, form, typical = pieces.dim, shape(pieces.dim), row_mass(weight)

    def add_rows(sums: tuple[Array, Array], rows: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        x, weight = rows

        def normalise(total: tuple[Array, Array], _: Array, block: Pieces) -> tuple[Array, Array]:
            density, _ = _log_density(block, x, form)
            top = jnp.maximum(total[0], _over_block(jnp.maximum, density))
            return top, total[1] * jnp.exp(total[0] - top) + _over_block(jnp.add, jnp.exp(density - top))

        top, total = fold_blocks(normalise, (jnp.full(len(x), -1e30), jnp.zeros(len(x))), pieces)
        share = divide(weight, total)

        def add(sums: tuple[Array, Array], slots: Array, block: Pieces) -> tuple[Array, Array]:
            density, scaled = _log_density(block, x, form)
            owned = jnp.exp(density - top) * share
            pull = owned * (form.freedom + dim) / (form.freedom + scaled)
            totals = jnp.stack([owned.sum(1), pull.sum(1), jnp.sum(pull * scaled, axis=1)], axis=1)
            return sums[0].at[slots].add(totals), sums[1].at[slots].add(dot(pull, x))

        return fold_blocks(add, sums, pieces), None

    rows = x.reshape(-1, cache_rows(x), dim), weight.reshape(-1, cache_rows(x))
    totals, first = jax.lax.scan(add_rows, (jnp.zeros((pieces.slots, 3)), jnp.zeros_like(pieces.centre)), rows)[0]
    mass, pulled, scatter = totals.T
    live = mass > 2.5 * typical
    move = jnp.where(live[:, None], divide(first, pulled[:, None]) - pieces.centre, 0)
    variance = (divide(scatter, pulled) * pieces.variance - squared_norm(move)) / dim
    # Part of the move may be the sum's rounding, and a piece on identical rows must still reach them afterwards.
    rounding = (1024 * jnp.finfo(x.dtype).eps) ** 2 * squared_norm(pieces.centre)
    variance = jnp.maximum(variance, jnp.minimum(squared_norm(move), rounding) / dim)
    unbiased = jnp.where(live, variance * divide(mass, mass - typical), 1)
    return Pieces.of(jnp.where(live, mass, 0), pieces.centre + move, unbiased)


def union(a: Pieces, b: Pieces) -> Pieces:
    """The piece with the moments of both."""
    part = divide(b.mass, a.mass + b.mass)
    gap = b.centre - a.centre
    variance = (1 - part) * a.variance + part * b.variance + part * (1 - part) * squared_norm(gap) / a.dim
    return Pieces(a.centre + part[..., None] * gap, variance, a.mass + b.mass)


def worth_of_split(
    part: Array, variances: tuple[Array, Array], squared_gap: Array, dim: int
) -> tuple[Float[Array, "..."], Float[Array, "..."]]:
    """What two pieces gain in log likelihood over their union, and what saying which is which costs, per row.

    `part` is the first one's share of their mass. No way of splitting one Gaussian gains more than it costs.
    """
    first, second = variances
    joint = part * first + (1 - part) * second + part * (1 - part) * squared_gap / dim
    gain = dim / 2 * (part * jnp.log(joint / first) + (1 - part) * jnp.log(joint / second))
    return gain, jax.scipy.special.entr(part) + jax.scipy.special.entr(1 - part)


def join_pairs(pieces: Pieces, partner: Int[Array, " slots"], cost: Float[Array, " slots"]) -> tuple[Pieces, Array]:
    """Merge each slot with its `partner` where neither has a cheaper merge on offer. Infinite cost offers none.

    Also returns the slot that each one went to.
    """
    slot = jnp.arange(pieces.slots)
    rank = jnp.zeros_like(slot).at[jnp.argsort(cost)].set(slot)
    best = rank.at[partner].min(jnp.where(jnp.isfinite(cost), rank, pieces.slots))
    leaves = jnp.isfinite(cost) & (best == rank) & (best[partner] == rank)
    merged = pieces.put(jnp.where(leaves, partner, pieces.slots), union(pieces[partner], pieces))
    return merged.only(~leaves), jnp.where(leaves, partner, slot)
