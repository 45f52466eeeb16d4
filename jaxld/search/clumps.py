"""Light clumps of junk that lie within a component's threshold. The last pass must keep them out of its mean."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxld._core.blocks import sum_by_label
from jaxld._core.linalg import divide, peak, squared_norm
from jaxld._core.shapes import gate
from jaxld.search.components import Components
from jaxld.search.gaussians import Fit
from jaxld.search.table import RANK, Table


class Clumps(NamedTuple):
    """Balls in the sample's coordinates divided by `units`. The first `count` are real."""

    centres: Float[Array, "slots dim"]
    squared_radii: Float[Array, " slots"]
    units: Float[Array, " dim"]
    count: Int[Array, ""]

    @classmethod
    def of(
        cls,
        table: Table,
        sphere: Int[Array, " rows"],
        slots: int,
        discarded: Bool[Array, " rows"],
        fit: Fit,
        components: Components,
    ) -> "Clumps":
        """The spheres with `discarded` rows within the threshold of a component that is wider than they are."""
        nearest, shapes = peak(fit.gaussians.scores)[1], components.shapes
        reach = (components.thresholds / components.sigmas) ** 2
        intrudes = discarded & (fit.gaussians.distances[nearest, jnp.arange(len(sphere))] <= reach[nearest])
        across = shapes.residuals * jnp.maximum(table.dim - RANK, 0)
        widths = components.sigmas**2 * (squared_norm(shapes.axes).sum(1) + across)  # mean squared distances

        columns = jnp.c_[table.y, jnp.ones(len(sphere)), intrudes, intrudes * widths[nearest]]
        sums = sum_by_label(table.evidence[:, None] * columns, sphere, slots)
        centres, (counts, intruders, summed_widths) = divide(sums[:, :-3], sums[:, -3:-2]), sums[:, -3:].T
        scatter = sum_by_label(table.evidence * squared_norm(table.y - centres[sphere]), sphere, slots)
        mean_square = divide(scatter * (counts + 1), counts * (counts - 1))  # for a new row
        real = mean_square * intruders < summed_widths
        order = jax.lax.top_k(real.astype(float), slots)[1]
        squared_radii = gate(table.dim) / table.dim * mean_square
        return cls(table.origin + centres[order] * table.units, squared_radii[order], table.units, real.sum())

    def hold(self, x: Float[Array, "rows dim"]) -> Bool[Array, " rows"]:
        def check(j: Array, inside: Array) -> Array:
            return inside | (jnp.nansum(((x - self.centres[j]) / self.units) ** 2, axis=1) <= self.squared_radii[j])

        return jax.lax.fori_loop(0, self.count, check, jnp.zeros(len(x), bool))
