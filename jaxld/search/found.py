"""What the search found, and how it sees other rows."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import map_rows, sum_by_label
from jaxld._core.linalg import dot, safe_divide, squared_norm
from jaxld._core.sample import Sample
from jaxld._core.stats import average
from jaxld.search.averages import Averages, likeliest
from jaxld.search.background import scattered_log_densities
from jaxld.search.components import Components


class Found(NamedTuple):
    """In the caller's columns and working units. With a required count, those components come first."""

    averages: Averages
    components: Components
    batch: Sample  # the rows that were searched
    places: Int[Array, " batch"]  # theirs in the sample
    label: Int[Array, " batch"]  # past the last slot for junk
    clump_weight: Float[Array, " batch"]  # that of each row's clump of junk; the row's own if it is in none
    median: Float[Array, " span"]  # of the batch, in its own coordinates
    crowded: Bool[Array, ""]  # whether heavy groups fill the slots, so that more may have gone unseen

    def label_of(self, x: Float[Array, "rows dim"]) -> Int[Array, " rows"]:
        """Each row's likeliest component; past the last slot for junk."""
        scores, labels = map_rows(lambda x: likeliest(self.components, x, gaps=False), x)
        return jnp.where(scores[0] > -jnp.inf, labels[0], len(self.components.mass))

    def batch_masses(self) -> Float[Array, " k+1"]:
        """Each component's weight in the batch, and then that of the junk."""
        return sum_by_label(self.batch.weight, self.label, len(self.components.mass) + 1)

    def log_densities(self, share: ArrayLike) -> tuple[Float[Array, " batch"], Float[Array, ""]]:
        """The mixture's in the columns that vary, and how many do. `share` is the least weight of a group."""
        mass, x = self.batch_masses()[:-1], self.batch.frame.lift(self.batch.x)
        varies = jnp.any((x != x[jnp.argmax(self.batch.weight)]) & (self.batch.weight[:, None] > 0), axis=0)
        shapes, sigmas = self.components.shapes, self.components.sigmas
        shapes = dataclasses.replace(shapes, residual_dim=x.shape[1] - shapes.rank, residual_weight=jnp.ones(()))
        model = self.components._replace(mass=mass, shapes=shapes, thresholds=jnp.full_like(mass, jnp.inf))
        scores, labels = likeliest(model, x, gaps=False)

        # A constant column is independent of the others, so its own density can be divided out.
        along = squared_norm(dot(shapes.axes, shapes.basis).mT)
        variances = along + shapes.residuals[:, None] * jnp.maximum(1 - squared_norm(shapes.basis.T), 0)
        log_widths = jnp.log(2 * jnp.pi * variances) / 2 + jnp.log(sigmas[:, None] * shapes.units)
        scores += jnp.sum(log_widths, axis=1, where=~varies)[labels]

        dim, junk = jnp.maximum(varies.sum(dtype=float), 1), jnp.where(self.label < len(mass), 0, self.batch.weight)
        as_junk = self._junk_log_densities(junk, dim, share)
        return jnp.where(junk > 0, as_junk, jax.nn.logsumexp(scores, axis=0)), dim

    def _junk_log_densities(self, junk: Float[Array, " batch"], dim: Array, share: ArrayLike) -> Float[Array, " batch"]:
        """The rows that have the weights `junk` are scattered over many scales, or one round Gaussian."""
        x = self.batch.x
        squares = squared_norm(x - average(x, junk))
        variance = safe_divide(dot(junk, squares), dim * junk.sum()) + 1e-24
        as_round = -(squares / variance + dim * jnp.log(2 * jnp.pi * variance)) / 2
        as_scattered = scattered_log_densities(x - self.median, self.batch.weight / share, dim)
        return jnp.log(junk.sum()) + jnp.maximum(as_round, as_scattered)

    def euclidean_thresholds(self, dim: ArrayLike) -> Float[Array, " k"]:
        """For spheres about the components' centres. Each still holds all of its rows."""
        centres, _, thresholds, _, _, shapes = self.components
        squares = jnp.nansum((self.batch.frame.lift(self.batch.x) - centres[self.label]) ** 2, axis=1)
        farthest = jax.ops.segment_max(jnp.where(self.batch.weight > 0, squares, 0), self.label, len(centres))
        counted = jnp.minimum(shapes.rank, dim) + shapes.residual_dim
        return jnp.sqrt(jnp.maximum(1.01 * farthest, thresholds**2 * dim / counted))
