"""The rows that the search must explain, and quick samples of them."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxld._linalg import divide
from jaxld._stage import bucket, stage
from jaxld.groups.pieces import BLOCK, Pieces, row_mass
from jaxld.groups.ties import copies, untie

BATCHES = 16
Batch = tuple[Int[Array, "... size"], Float[Array, "... size"]]  # rows' indices, and weights that stand for all rows


class Field(eqx.Module):
    """The rows to be explained, and the least weight `share` of a group that must be found.

    A heavy row is no better evidence of a group than a light one, so its `weight` is capped and the rest is `excess`.
    """

    x: Float[Array, "rows dim"]
    weight: Float[Array, " rows"]
    excess: Float[Array, " rows"]
    share: Float[Array, ""]
    copies: Float[Array, ""]
    typical: Float[Array, ""]  # the weight of one row
    batches: Batch
    wide_batch: Batch  # of four times the size
    slots: int = eqx.field(static=True)

    @classmethod
    def of(cls, x: Array, weight: Array, share: float, key: PRNGKeyArray, least_slots: int = 0) -> "Field":
        slots = bucket(max(min(6 / share, len(x)), least_slots, 4 * BLOCK))
        x = untie(x, weight, key) if x.shape[1] <= 8 else x  # in many dimensions rows rarely tie
        return cls(x, *_survey(x, weight, share, max(2048, bucket(40 / share, 4)), key), slots=slots)

    @property
    def batch_size(self) -> int:
        return self.batches[0].shape[1]

    def true_mass(self, pieces: Pieces, label: Int[Array, " rows"]) -> Float[Array, " slots"]:
        """Each piece's mass with the excess of the rows that have its label."""
        return pieces.mass + jax.ops.segment_sum(self.excess, label, pieces.slots)

    def batch(self, turn: Array) -> tuple[Float[Array, "size dim"], Float[Array, " size"]]:
        """Other rows at each turn, which keeps a piece from fitting its own rows' noise."""
        index, weight = (table[turn % len(table)] for table in self.batches)
        return self.x[index], weight


@stage("size")
def _survey(
    x: Array, given: Array, share: float, size: int, key: PRNGKeyArray
) -> tuple[Array, Array, Array, Array, Array, Batch, Batch]:
    weight = jnp.minimum(given, jnp.maximum(share / 32, 2 * row_mass(given)))
    below, keys = jnp.cumsum(weight), jax.random.split(jax.random.fold_in(key, 1))

    def stratified(count: int, size: int, key: PRNGKeyArray) -> Batch:
        """Batches that each have a random row from `size` equal stretches of the weight."""
        if size >= len(x):
            return jnp.arange(len(x))[None], weight[None]
        step = below[-1] / size
        index = jnp.searchsorted(below, (jnp.arange(size) + jax.random.uniform(key, (count, size))) * step)
        present = (jnp.diff(index, prepend=-1) > 0) & (weight[index] > 0)
        drawn = jnp.where(present, jnp.maximum(weight[index], step), 0)
        return index, drawn * divide(below[-1], drawn.sum(1, keepdims=True))

    batches, (index, drawn) = stratified(BATCHES, size, keys[0]), stratified(1, 4 * size, keys[1])
    figures = jnp.asarray(share, float), copies(x, weight), row_mass(weight)
    return weight, given - weight, *figures, batches, (index[0], drawn[0])
