"""The result of `list_decode`."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxld._result import Result
from jaxld._rows import flatten, rows_like
from jaxld._spheres import score_rows
from jaxld.decode.tree import Tree


class Candidates(Result):
    """A short list of means, largest support first. The true mean is within the radius of the one nearest to it.

    Attributes:
        means: the candidates, each shaped like one row.
        radii: their certified errors, in the data's units.
        sigmas: the bound on the inliers' spread on which each radius is conditional.
        support: the share of the data that each explains. About zero for an entry that is listed only because the
            search could not rule its neighbourhood out.
        valid: false for padding, which repeats the first candidate with zero support.
        spreads: the standard deviation per coordinate of each candidate's rows.
        thresholds: the distance past which a row is not a candidate's.
        tree: the search's `Tree`; None if `size` was given.
    """

    means: PyTree[Float[Array, "length ..."]]
    radii: Float[Array, " length"]
    sigmas: Float[Array, " length"]
    support: Float[Array, " length"]
    valid: Bool[Array, " length"]
    spreads: Float[Array, " length"]
    thresholds: Float[Array, " length"]
    code: Int[Array, ""]
    tree: Tree | None = eqx.field(default=None, repr=False)

    def scores(self, x: Any) -> Float[Array, "length rows"]:
        """Each row's log density under a spherical Gaussian at each candidate; minus infinity for an unusable row."""
        return self._score(x)[0]

    def inliers(self, x: Any) -> Bool[Array, "length rows"]:
        """Give each row to the candidate that explains it best, or to none."""
        scores, within = self._score(x)
        prior = jnp.log(jnp.maximum(self.support, 1e-3 * self.support.max(initial=1e-9)))
        scores = jnp.where(within & self.valid[:, None], scores + prior[:, None], -jnp.inf)
        best = (scores == scores.max(0, initial=-jnp.inf)) & (scores > -jnp.inf)
        return best & (jnp.cumsum(best, axis=0) == 1)

    def select(self, trusted_rows: Any) -> Int[Array, ""]:
        """The index of the candidate that best explains one or more rows known to be real."""
        scores = self.scores(trusted_rows)
        return jnp.argmax(jnp.where(jnp.isfinite(scores).any(0), scores, 0).sum(1))

    def _score(self, x: Any) -> tuple[Array, Array]:
        means = flatten(self.means)[0]
        return score_rows(means, self.spreads, self.thresholds, rows_like(x, means))
