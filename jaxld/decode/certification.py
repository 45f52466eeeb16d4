"""`certify`: radii for anyone's centres, from the multifilter tree and the Voronoi certificate."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxld._core import arguments
from jaxld._core.keys import own_key
from jaxld._core.linalg import factorise, squared_norm
from jaxld._core.new_rows import rows_like
from jaxld._core.result import Result, Status, first_problem, warn_unless_ok
from jaxld._core.rows import read_rows
from jaxld._core.sample import Sample
from jaxld._core.sharding import on_any_mesh, replicate
from jaxld._core.stage import is_traced, stage
from jaxld.decode.forest import grow_forest
from jaxld.decode.radii import Listed, radii_of
from jaxld.decode.settings import Settings, prepare
from jaxld.decode.worklist import Forest


class Certificate(Result):
    """The result of `certify`.

    Attributes:
        radii: one for each centre, in the order given. The true mean is within the radius of the centre nearest to it.
            Infinite for a centre that cannot be that one.
    """

    radii: Float[Array, " centres"]
    code: Int[Array, ""]


@on_any_mesh
def certify(
    x: Any,
    means: Any,
    alpha: float,
    *,
    sigma: ArrayLike,
    key: PRNGKeyArray,
    degree: int | None = None,
    sample_weight: Any = None,
    tails: Literal["gaussian", "heavy"] = "gaussian",
    failure_probability: float = 1e-3,
) -> Certificate:
    """Error radii for centres from anywhere, such as k-means's. They may have been fitted to `x` itself.

    If a share `alpha` of the rows are independent draws from one Gaussian with covariance at most `sigma**2 I`, its
    mean is within `radii[i]` of the nearest centre `i`, except with probability `failure_probability`. A list that
    misses such a group is shown up by a large radius.

    Args:
        x: rows, in any form that `list_decode` takes.
        means: the centres, in the form of `x`.
        alpha: a lower bound on a group's share of the rows, at least 0.0001.
        sigma: an upper bound on its standard deviation in any direction.
        key: a JAX random key.
        degree, sample_weight, tails, failure_probability: as for `list_decode`.
    """
    alpha, bound = arguments.check_share("alpha", alpha), arguments.check_sigma(sigma)
    if bound is None:
        raise ValueError("certify needs sigma, a bound on a group's spread. list_decode can do without.")
    key = own_key(key)
    rows, layout = read_rows(x, sample_weight, alpha)
    centres = rows_like(means, layout.template(), layout.columns, "means")
    if not len(centres) or not (is_traced(centres) or jnp.isfinite(centres).all()):
        raise ValueError("means needs at least one centre, and no NaN or infinity.")
    settings = Settings.of(rows, alpha, degree, tails, failure_probability)
    _, sample, problem = prepare(rows, bound, settings, key)
    forest, _ = grow_forest(problem, sample.guesses, alpha, settings.degree, traceable=is_traced(problem))
    listed, finite = _as_list(centres, sample)
    result = _certificate(radii_of(listed, problem, forest, alpha, groups=len(centres)), finite, sample, forest)
    warn_unless_ok(result, rows.x, layout.columns)
    return result


@stage()
def _as_list(centres: Float[Array, "k dim"], sample: Sample) -> tuple[Listed, Bool[Array, ""]]:
    """The centres in the sample's coordinates, and whether they were all finite."""
    frame, means = sample.frame, jax.lax.stop_gradient(centres) / sample.frame.unit
    usable = jnp.isfinite(squared_norm(means))  # any of these is nearer to the rows than a centre that overflows
    means = jnp.where(usable[:, None], means, 0)
    if frame.basis is None:
        located = jnp.pad(means, ((0, 0), (0, sample.x.shape[1] - means.shape[1])))
    else:  # a centre may lie outside the rows' span
        outside = means - frame.lift(frame.project(means))
        located = jnp.concatenate([frame.project(means), factorise(jnp.linalg.qr, outside.T).R.T], axis=1)
    return Listed(located, jnp.repeat(sample.guesses, len(means)), usable, usable), jnp.isfinite(centres).all()


@stage()
def _certificate(radii: Float[Array, " k"], finite: Bool[Array, ""], sample: Sample, forest: Forest) -> Certificate:
    frame = sample.frame
    problems = frame.problems | {
        Status.BAD_ARGUMENT: ~frame.valid_arguments | ~finite,
        Status.NO_GROUP: forest.count == 0,
        Status.OUT_OF_STEPS: ~forest.complete,
    }
    radii = jnp.where(finite & frame.searchable, radii * frame.unit, jnp.inf)
    return replicate(Certificate(radii, first_problem(problems)), sample.x)
