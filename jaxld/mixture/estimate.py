"""`learn_mixture`: the search's heavy groups, as a model in the caller's units."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from tqdm import tqdm

from jaxld._core import arguments
from jaxld._core.keys import own_key
from jaxld._core.linalg import rounding_error, safe_sqrt
from jaxld._core.padding import pad_table
from jaxld._core.result import Status, first_problem, heaviest_first, warn_unless_ok, with_columns, with_length
from jaxld._core.rows import read_rows
from jaxld._core.sample import Sample, sample_size, span_of, take_sample
from jaxld._core.shapes import chi_square_cutoff
from jaxld._core.sharding import on_any_mesh, replicate
from jaxld._core.stage import stage
from jaxld.mixture.learner import learn_spheres
from jaxld.mixture.model import Mixture, SphericalMixture
from jaxld.mixture.subspace import subspace_rank
from jaxld.multifilter.spectral import check_degree
from jaxld.search import FEWEST_ROWS, HEAVY, MOST_COMPONENTS, SLACK, Averages, Found, batch_size, search


@on_any_mesh
def learn_mixture(
    x: Any,
    min_weight: float,
    *,
    key: PRNGKeyArray,
    num_components: int | None = None,
    covariance: Literal["auto", "spherical"] = "auto",
    sigma: ArrayLike | None = None,
    degree: int | None = None,
    size: int | None = None,
    sample_weight: Any = None,
    polish: bool = True,
    progress: bool = False,
) -> Mixture | SphericalMixture:
    """Every component that holds at least `min_weight` of the rows, with the rest labelled junk.

    Args:
        x: rows, as an array of shape (rows, dim) or (rows,), or a pytree of arrays with a common leading axis.
            NaN marks a missing value, and the search uses the row's other values if they are at least half.
        min_weight: a lower bound on a component's share of all rows, at least 0.0001.
        key: a JAX random key.
        num_components: return exactly this many, at most 4,096, even where they overlap. By default, groups whose union
            is log-concave are one component.
        covariance: "auto" gives a `Mixture`, whose components have as much shape as their rows can show. "spherical"
            gives a `SphericalMixture` of the same groups.
        sigma: an upper bound on a component's standard deviation in any direction. Lengths are then Euclidean. By
            default each component has its own scale, and each column its own unit.
        degree: of the polynomials that the paper's learner uses; 1 by default. The search uses none.
        size: pad the components to this length, at most 100,000, as `jnp.unique` does. Needed under `jit`, `vmap`
            and `scan`.
        sample_weight: relative weights of the rows; zero means absent.
        polish: if false, leave the search out and run the paper's learner, which gives a `SphericalMixture`. It needs
            round components that are far apart, and takes the heaviest `num_components` of those.
        progress: show a progress bar, unless `size` is given.
    """
    share, sigma = arguments.check_share("min_weight", min_weight), arguments.check_sigma(sigma)
    size, degree = arguments.check_size(size), arguments.optional_count("degree", degree)
    count = arguments.optional_count("num_components", num_components)
    if covariance not in ("auto", "spherical"):
        raise ValueError(f'covariance must be "auto" or "spherical", not {covariance!r}.')
    if count is not None and count > MOST_COMPONENTS:
        raise ValueError(f"num_components may be at most {MOST_COMPONENTS:,}, not {count:,}.")
    (given, layout), key = read_rows(x, sample_weight, share), own_key(key)
    length, dim = given.x.shape
    if count is not None and count > length:
        raise ValueError(f"num_components={count} is more than the {length} rows.")
    rows = pad_table(given) if polish and span_of(dim, length) == dim else given
    kept_rows = batch_size(len(rows.x), share, count) if polish else sample_size(rows, share)
    span = span_of(dim, kept_rows)
    check_degree(degree or 1, span if polish else subspace_rank(share, span))
    sample = take_sample(rows, share, sigma, kept_rows, key, gaps=polish)
    arguments.require_size_if_traced(size, (sample, key))

    if polish:
        with tqdm(desc="learn_mixture", total=1, unit=" search", disable=not progress or bool(size)) as bar:
            found = search(rows, sample, share, key, count)
            bar.update()
        averages, crowded = found.averages, found.crowded
    else:
        found = None
        averages, crowded = learn_spheres(
            rows, sample, share, degree or 1, key, traceable=bool(size), progress=progress
        )

    slots = min(size or arguments.LARGEST_SIZE, len(averages.mass))
    result = _assemble(sample, averages, found, crowded, share, count, covariance == "spherical", slots)
    result = layout.label(with_columns(with_length(result, size), dim), "means")
    warn_unless_ok(result, given.x, layout.columns)
    return result


@stage("spherical", "slots")
def _assemble(
    sample: Sample,
    averages: Averages,
    found: Found | None,
    crowded: Array,
    share: ArrayLike,
    count: ArrayLike | None,
    spherical: bool,
    slots: int,
) -> Mixture | SphericalMixture:
    """The heavy groups as a model in the caller's units. `found` is the search's answer, if it ran."""
    frame, dim, (means, variances, mass) = sample.frame, sample.frame.dim, averages
    component = mass >= HEAVY * share
    if found is None:
        thresholds = jax.lax.stop_gradient(
            jnp.maximum(safe_sqrt(chi_square_cutoff(dim) * variances), 2 * rounding_error(means) + 1e-12)
        )
        component &= jnp.sum(mass[None] > mass[:, None], axis=1) < (len(mass) if count is None else count)
    else:
        thresholds = found.euclidean_thresholds(dim) if spherical else found.components.thresholds
        component = component if count is None else (jnp.arange(len(mass)) < count) & (mass > 0)
    if sample.sigma is not None:
        component &= variances <= (SLACK * sample.sigma) ** 2
    order, valid = heaviest_first(mass, component, slots)
    mass, thresholds = jnp.where(valid, mass[order], 0), thresholds[order]
    problems = frame.problems | {
        Status.TOO_FEW_ROWS: jnp.sum(sample.weight > 0, dtype=float) < FEWEST_ROWS,
        Status.NO_GROUP: ~component.any(),
        Status.SIZE_TOO_SMALL: component.sum() > slots,
        Status.WRONG_COUNT: count is not None and component.sum() != count,
        Status.OUT_OF_STEPS: crowded,
    }
    # Identical rows have no spread, but a density needs one.
    sigmas = jnp.maximum(safe_sqrt(variances[order]), 1e-6 * thresholds)
    parameters = means[order] * frame.unit, sigmas * frame.unit, mass
    fields = {
        "valid": valid,
        "thresholds": thresholds * frame.unit,
        "outlier_fraction": jnp.maximum(1 - mass.sum(), 0),
        "non_gaussianity": found and found.components.non_gaussianity[order],
        "code": first_problem(problems),
    }
    if spherical or found is None:
        return replicate(SphericalMixture(*parameters, **fields), sample.x)
    return replicate(Mixture(*parameters, shapes=found.components.shapes.take(order), **fields), sample.x)
