"""What the search found, and how it sees other rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxld._core.blocks import map_rows
from jaxld._core.sample import Sample
from jaxld.search.averages import Averages, likeliest
from jaxld.search.components import Components


class Found(NamedTuple):
    """In the caller's columns and working units. With a required count, those components come first."""

    averages: Averages
    components: Components
    batch: Sample  # the rows that were searched
    places: Int[Array, " batch"]  # theirs in the sample
    label: Int[Array, " batch"]  # past the last slot for junk
    crowded: Bool[Array, ""]  # whether heavy groups fill the slots, so that more may have gone unseen

    def label_of(self, x: Float[Array, "rows dim"]) -> Int[Array, " rows"]:
        """Each row's likeliest component; past the last slot for junk."""
        scores, labels = map_rows(lambda x: likeliest(self.components, x, gaps=False), x)
        return jnp.where(scores[0] > -jnp.inf, labels[0], len(self.components.mass))

    def log_densities(self) -> Float[Array, " batch"]:
        """The batch's under the mixture. Infinite for junk, which nothing else is then to claim."""
        mass, x = jax.lax.stop_gradient(self.averages.mass), self.batch.frame.lift(self.batch.x)
        shapes, unbounded = self.components.shapes.as_densities(), jnp.full_like(mass, jnp.inf)
        scores = likeliest(
            self.components._replace(mass=mass, shapes=shapes, thresholds=unbounded), x, gaps=False
        ).scores
        return jnp.where(self.label < len(mass), jax.nn.logsumexp(scores, axis=0), jnp.inf)

    def euclidean_thresholds(self, dim: ArrayLike) -> Float[Array, " k"]:
        """For spheres about the components' centres. Each still holds all of its rows."""
        centres, _, thresholds, _, _, shapes = self.components
        squares = jnp.nansum((self.batch.frame.lift(self.batch.x) - centres[self.label]) ** 2, axis=1)
        farthest = jax.ops.segment_max(jnp.where(self.batch.weight > 0, squares, 0), self.label, len(centres))
        counted = jnp.minimum(shapes.rank, dim) + shapes.residual_dim
        return jnp.sqrt(jnp.maximum(1.01 * farthest, thresholds**2 * dim / counted))
