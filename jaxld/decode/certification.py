"""`certify`: radii for anyone's centres. `list_decode` is a search, and then this."""

import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from jaxld._core import arguments
from jaxld._core.keys import own_key
from jaxld._core.linalg import factorise, squared_norm
from jaxld._core.new_rows import rows_like
from jaxld._core.result import Result, Status, first_problem, warn_unless_ok
from jaxld._core.rows import Rows, read_rows
from jaxld._core.sample import Sample, sample_size, span_of, take_sample
from jaxld._core.sharding import on_any_mesh, replicate
from jaxld._core.stage import is_traced, stage
from jaxld.decode.forest import grow_forest, plant, tails_of
from jaxld.decode.radii import radii_from
from jaxld.decode.recount import recount
from jaxld.decode.tree import Tree
from jaxld.decode.walk import Forest
from jaxld.multifilter import Tails
from jaxld.multifilter.spectral import check_degree, default_degree

ROWS_PER_FEATURE = 100  # of the inliers; with far fewer, the proved margins let no polynomial cut


class Certificate(Result):
    """The result of `certify`.

    Attributes:
        radii: one for each centre, in the order given. The true mean is within the radius of the centre nearest to it.
            Infinite for a centre that cannot be that one.
    """

    radii: Float[Array, " centres"]
    code: Int[Array, ""]


class Settings(NamedTuple):
    """The checked options of a run of the multifilter tree."""

    alpha: float
    sample_size: int
    degree: int
    heavy: bool
    failure_probability: float

    @classmethod
    def of(cls, rows: Rows, alpha: float, degree: Any, tails: str, failure_probability: Any) -> "Settings":
        if tails not in ("gaussian", "heavy"):
            raise ValueError(f'tails must be "gaussian" or "heavy", not {tails!r}.')
        size = sample_size(rows, alpha)
        span = span_of(rows.x.shape[1], size)
        given = arguments.optional_count("degree", degree)
        check_degree(degree := given or default_degree(size, span, alpha), span)
        if given and given > 1:  # a cut on a polynomial's values needs many inliers for each coefficient
            size = sample_size(rows, alpha, ROWS_PER_FEATURE * math.comb(span + degree, degree))
        return cls(alpha, size, degree, tails == "heavy", arguments.check_failure_probability(failure_probability))


def confine(
    sample: Sample,
    settings: Settings,
    key: PRNGKeyArray,
    guesses: Array,
    *,
    compiled: bool,
    progress: bool = False,
) -> tuple[Forest, Tails, Tree | None]:
    """Leaves of which one confines the true mean, if one of the `guesses` bounds the inliers' spread."""
    alpha = settings.alpha
    tails = tails_of(sample, alpha, settings.failure_probability, settings.heavy)
    roots = plant(sample, guesses, tails, alpha, key)
    forest, tree = grow_forest(sample, roots, tails, alpha, settings.degree, key, compiled=compiled, progress=progress)
    return recount(sample, forest, tails), tails, tree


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
    sample = take_sample(rows, alpha, bound, settings.sample_size, key, padded=True)
    forest = confine(sample, settings, key, sample.guesses, compiled=is_traced((sample, key)))[0]
    result = _certificate(sample, forest, centres)
    warn_unless_ok(result, rows.x, layout.columns)
    return result


@stage()
def _certificate(sample: Sample, forest: Forest, centres: Float[Array, "k dim"]) -> Certificate:
    frame, centres = sample.frame, jax.lax.stop_gradient(centres)
    means, finite = centres / frame.unit, jnp.isfinite(centres).all()
    usable = jnp.isfinite(squared_norm(means))  # any of these is nearer to the rows than a centre that overflows
    means = jnp.where(usable[:, None], means, 0)
    located = frame.project(means)
    if frame.basis is not None:  # a centre may lie outside the rows' span
        located = jnp.concatenate([located, factorise(jnp.linalg.qr, (means - frame.lift(located)).T).R.T], axis=1)
    radii = radii_from(forest, located, jnp.repeat(sample.guesses, len(means)), usable, frame)
    problems = frame.problems | {
        Status.BAD_ARGUMENT: ~frame.sound | ~finite,
        Status.NO_GROUP: forest.count == 0,
        Status.OUT_OF_STEPS: ~forest.complete,
    }
    return replicate(Certificate(jnp.where(finite, radii * frame.unit, jnp.inf), first_problem(problems)), sample.x)
