"""A mixture of spherical Gaussians with junk."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxld._result import Result, Status, is_traced
from jaxld._rows import flatten, rows_like
from jaxld._spheres import score_rows
from jaxld.groups.pieces import gate


class SphericalMixture(Result):
    """The result of `learn_mixture`, heaviest component first; or a mixture built from your own parameters.

    Attributes:
        means: the components' means, each shaped like one row.
        sigmas: their standard deviations per coordinate.
        weights: their shares of the rows that are not junk. They are scaled to sum to 1.
        valid: false for padding, which repeats the first component with zero weight. By default, `weights > 0`.
        thresholds: the distance past which a row is junk to each component. By default, five deviations of a
            Gaussian's squared distance, or 1.5 times its mean if that is more.
        outlier_fraction: the share of the data that no component explains.
    """

    means: PyTree[Float[Array, "components ..."]]
    sigmas: Float[Array, " components"]
    weights: Float[Array, " components"]
    valid: Bool[Array, " components"]
    thresholds: Float[Array, " components"]
    outlier_fraction: Float[Array, ""]
    code: Int[Array, ""]

    def __init__(
        self,
        means: Any,
        sigmas: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        thresholds: ArrayLike | None = None,
        outlier_fraction: ArrayLike = 0.0,
        code: ArrayLike = Status.OK,
    ) -> None:
        matrix, layout = flatten(means)
        count, dim = matrix.shape

        def for_each(name: str, value: Any) -> Array:
            value = jnp.asarray(value, float)
            if value.shape not in ((), (count,)):
                raise ValueError(f"{name} needs one entry for each of the {count} means, not shape {value.shape}.")
            return jnp.broadcast_to(value, (count,))

        self.means = layout.restore(matrix)
        self.sigmas = for_each("sigmas", sigmas)
        weights = for_each("weights", 1 if weights is None else weights)
        if not is_traced((self.sigmas, weights, code)) and count and np.equal(code, Status.OK):
            if not (np.all(self.sigmas > 0) and np.all(weights >= 0) and weights.sum() > 0):
                raise ValueError("sigmas must be positive, and weights not negative and not all zero.")
        self.weights = weights / jnp.where(weights.any(), weights.sum(), 1)
        self.valid = weights > 0 if valid is None else jnp.asarray(valid, bool)
        self.thresholds = gate(dim) ** 0.5 * self.sigmas if thresholds is None else for_each("thresholds", thresholds)
        self.outlier_fraction = jnp.asarray(outlier_fraction, float)
        self.code = jnp.asarray(code, int)

    def predict(self, x: Any) -> Int[Array, " rows"]:
        """Each row's likeliest component among those whose threshold it is within; -1 for junk."""
        scores, within = self._score(x)
        scores = jnp.where(within, scores, -jnp.inf)
        return jnp.argmax(jnp.pad(scores, ((1, 0), (0, 0)), constant_values=-jnp.inf), axis=0) - 1

    def responsibilities(self, x: Any) -> Float[Array, "rows components"]:
        """Each row's posterior over the components, junk or not. A row with NaN or infinity gets zeros."""
        scores, usable = self._usable_scores(x)
        return jnp.where(usable, jax.nn.softmax(scores, axis=0) if len(scores) else scores, 0).T

    def log_prob(self, x: Any) -> Float[Array, " rows"]:
        """The log density of the components' mixture. A row with NaN or infinity gets minus infinity."""
        scores, usable = self._usable_scores(x)
        return jnp.where(usable, jax.nn.logsumexp(scores, axis=0), -jnp.inf)

    def sample(self, key: PRNGKeyArray, count: int) -> PyTree[Float[Array, "count ..."]]:
        """Rows drawn from the components, without junk."""
        means, layout = flatten(self.means)
        label_key, noise_key = jax.random.split(key)
        label = jax.random.choice(label_key, len(self.weights), (count,), p=self.weights)
        noise = jax.random.normal(noise_key, (count, means.shape[1]))
        return layout.restore(means[label] + self.sigmas[label, None] * noise)

    def _score(self, x: Any) -> tuple[Float[Array, "components rows"], Bool[Array, "components rows"]]:
        means, present = flatten(self.means)[0], self.weights > 0
        densities, within = score_rows(means, self.sigmas, self.thresholds, rows_like(x, means))
        log_weights = jnp.where(present, jnp.log(jnp.where(present, self.weights, 1)), -jnp.inf)
        return densities + log_weights[:, None], within

    def _usable_scores(self, x: Any) -> tuple[Float[Array, "components rows"], Bool[Array, " rows"]]:
        """With zeros for rows that have no finite score, so that derivatives stay finite."""
        scores = self._score(x)[0]
        usable = jnp.isfinite(scores).any(0)
        return jnp.where(usable, scores, 0), usable
