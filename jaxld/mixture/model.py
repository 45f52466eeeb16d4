"""Mixtures of Gaussians with junk."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxld._core.arguments import check_eps, check_failure_probability
from jaxld._core.keys import own_key
from jaxld._core.new_rows import for_each_row, padded, rows_like
from jaxld._core.result import Result, Status, column_names
from jaxld._core.rows import flatten, refuse_tuple_of_rows, require_float32_resolves, split, unlabelled
from jaxld._core.shapes import PREFIX, Shapes, chi_square_cutoff, column_deviations, score_rows
from jaxld._core.stage import is_traced, stage
from jaxld.mixture.certification import component_radii


class _Model(Result):
    """What both kinds of mixture share. A spherical one has no `shapes`."""

    means: PyTree[Float[Array, "components ..."]]
    sigmas: Float[Array, " components"]
    weights: Float[Array, " components"]
    valid: Bool[Array, " components"]
    thresholds: Float[Array, " components"]
    outlier_fraction: Float[Array, ""]
    non_gaussianity: Float[Array, " components"] | None
    code: Int[Array, ""]
    shapes: Shapes | None = eqx.field(repr=False)
    columns: tuple[str, ...] = column_names()

    def __init__(
        self,
        means: Any,
        sigmas: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        valid: ArrayLike | None = None,
        thresholds: ArrayLike | None = None,
        outlier_fraction: ArrayLike = 0.0,
        non_gaussianity: ArrayLike | None = None,
        code: ArrayLike = Status.OK,
        columns: Any = (),
    ) -> None:
        if valid is None:  # a fit's own means are in the form that it read
            refuse_tuple_of_rows("means", means)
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
        self.thresholds = (
            jnp.sqrt(chi_square_cutoff(dim)) * self.sigmas if thresholds is None else for_each("thresholds", thresholds)
        )
        self.outlier_fraction = jnp.asarray(outlier_fraction, float)
        self.non_gaussianity = None if non_gaussianity is None else for_each("non_gaussianity", non_gaussianity)
        self.code = jnp.asarray(code, int)
        self.shapes, self.columns = None, tuple(columns) or layout.columns
        require_float32_resolves(split(means)[0], lambda: column_deviations(sigmas, None))

    def predict(self, x: Any) -> Int[Array, " rows"]:
        """Each row's likeliest component among those whose threshold it is within; -1 for junk.

        Here and in the two methods below, a row with NaN is judged by its other values. One with infinity, or with most
        of its values NaN, is unusable.
        """
        return for_each_row(_predict, self._arrays, rows_like(x, self.means, self.columns))

    def responsibilities(self, x: Any) -> Float[Array, "rows components"]:
        """Each row's posterior over the components, junk or not. An unusable row gets zeros."""
        return for_each_row(_responsibilities, self._arrays, rows_like(x, self.means, self.columns))

    def log_prob(self, x: Any) -> Float[Array, " rows"]:
        """The log density of the components' mixture. An unusable row gets minus infinity."""
        return for_each_row(_log_prob, self._arrays, rows_like(x, self.means, self.columns))

    def sample(self, key: PRNGKeyArray, count: int) -> PyTree[Float[Array, "count ..."]]:
        """Rows drawn from the components, without junk."""
        return flatten(self.means)[1].restore(_sample(self._arrays, key, count))

    def certify(
        self, fresh_rows: Any, eps: float, *, key: PRNGKeyArray, failure_probability: float = 1e-3
    ) -> Float[Array, " components"]:
        """A radius about each of `means`, in the data's units, from rows that had no part in the fit.

        A component's cell is the space within its threshold, and on its side of a plane towards each other component.
        Suppose that all but a share `eps` of the fresh rows in the cell come from one Gaussian, whose covariance is
        at most 1.25**2 times the component's. Then that Gaussian's mean is within the radius, except with probability
        `failure_probability` for all components together. The radius is infinite where the rows are too few, too wide
        for such a Gaussian, or too crowded at the cell's edge to bound it, and for padding.
        """
        chance, means = check_failure_probability(failure_probability), self._arrays.means
        x = padded(rows_like(fresh_rows, self.means, self.columns, "fresh_rows"))
        if not len(means) or not len(x):
            return jnp.full(len(means), jnp.inf)
        parameters = means, self.sigmas, self.thresholds, self.weights, self.shapes
        return component_radii(*parameters, x, check_eps(eps), chance, own_key(key))

    def covariances(self) -> Float[Array, "components dim dim"]:
        """The components' covariance matrices, over a row's leaves side by side."""
        shapes = jnp.eye(flatten(self.means)[0].shape[1])[None] if self.shapes is None else self.shapes.matrices()
        return self.sigmas[:, None, None] ** 2 * shapes

    @property
    def _arrays(self) -> "_Model":
        require_float32_resolves(self.means, lambda: column_deviations(self.sigmas, self.shapes))
        return unlabelled(self)


class SphericalMixture(_Model):
    """A mixture of spheres, heaviest first: `learn_mixture`'s with `covariance="spherical"`, or your own parameters.

    Attributes:
        means: the components' means, each shaped like one row.
        sigmas: their standard deviations per coordinate.
        weights: their shares of the rows that are not junk. They are scaled to sum to 1.
        valid: false for padding, which repeats the first component with zero weight. By default, `weights > 0`.
        thresholds: the distance past which a row is junk to each component. By default, five deviations of a
            Gaussian's squared distance, or 1.5 times its mean if that is more.
        outlier_fraction: the share of the data that no component explains.
        non_gaussianity: how far each component's rows are from one Gaussian, by their skewness and kurtosis. It is
            zero within chance, about 0.2 for two classes 3 sigma apart, and more for a skewed class. None unless the
            search made the fit.
        columns: the labels of the data frame that was fitted, by which later frames are read.
    """

    __init__ = _Model.__init__  # or type checkers would take the fields for the parameters


class Mixture(_Model):
    """The result of `learn_mixture`: Gaussians of any shape, heaviest first.

    It has every field and method of `SphericalMixture`. `sigmas` is the root mean square spread per coordinate, and
    `thresholds` are Mahalanobis distances times `sigmas`. `shapes` holds the covariances in a compact form.
    """

    def __init__(
        self,
        means: Any,
        sigmas: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        shapes: Shapes | None = None,
        **fields: Any,
    ) -> None:
        saved = {name: fields.pop(name) for name in list(fields) if name.startswith(PREFIX)}
        super().__init__(means, sigmas, weights, **fields)
        self.shapes = Shapes.from_arrays(saved) if saved else shapes
        require_float32_resolves(split(means)[0], lambda: column_deviations(sigmas, self.shapes))


def _score(model: _Model, x: Array) -> tuple[Float[Array, "k rows"], Bool[Array, "k rows"]]:
    present = model.weights > 0
    densities, within = score_rows(model.means, model.sigmas, model.thresholds, model.shapes, x, gaps=True)
    log_weights = jnp.where(present, jnp.log(jnp.where(present, model.weights, 1)), -jnp.inf)
    return densities + log_weights[:, None], within


def _usable_scores(model: _Model, x: Array) -> tuple[Float[Array, "k rows"], Bool[Array, " rows"]]:
    """With zeros for rows that have no finite score, so that derivatives stay finite."""
    scores = _score(model, x)[0]
    usable = jnp.isfinite(scores).any(0)
    return jnp.where(usable, scores, 0), usable


def _predict(model: _Model, x: Array) -> Array:
    scores, within = _score(model, x)
    scores = jnp.where(within, scores, -jnp.inf)
    return jnp.argmax(jnp.pad(scores, ((1, 0), (0, 0)), constant_values=-jnp.inf), axis=0) - 1


def _responsibilities(model: _Model, x: Array) -> Array:
    scores, usable = _usable_scores(model, x)
    return jnp.where(usable, jax.nn.softmax(scores, axis=0) if len(scores) else scores, 0).T


def _log_prob(model: _Model, x: Array) -> Array:
    if model.shapes is not None:
        model = eqx.tree_at(lambda model: model.shapes, model, model.shapes.as_densities())
    scores, usable = _usable_scores(model, x)
    return jnp.where(usable, jax.nn.logsumexp(scores, axis=0), -jnp.inf)


@stage("count")
def _sample(model: _Model, key: PRNGKeyArray, count: int) -> Float[Array, "count dim"]:
    label_key, noise_key = jax.random.split(key)
    label = jax.random.choice(label_key, len(model.weights), (count,), p=model.weights)
    noise = jax.random.normal(noise_key, (count, model.means.shape[1]))
    noise = noise if model.shapes is None else model.shapes.colour(noise, label)
    return model.means[label] + model.sigmas[label, None] * noise
