"""`learn_mixture`: the search's heavy groups, as a model in the caller's units."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from tqdm import tqdm

from jaxld._core import arguments
from jaxld._core.keys import own_key
from jaxld._core.linalg import root, rounding
from jaxld._core.result import Status, first_problem, heaviest_first, warn_unless_ok, with_length
from jaxld._core.rows import read_rows
from jaxld._core.sample import Sample, sample_size, span_of, take_sample
from jaxld._core.shapes import gate
from jaxld._core.sharding import on_any_mesh, replicate
from jaxld._core.stage import bucket, stage
from jaxld.fit import FEWEST, HEAVY, SLACK, Averages, Gaussians, batch_size, search
from jaxld.mixture.learner import learn_spheres, spheres_within
from jaxld.mixture.model import Mixture, SphericalMixture
from jaxld.mixture.subspace import subspace_rank
from jaxld.multifilter.spectral import check_degree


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
        min_weight: a lower bound on a component's share of all rows, at least 0.0001.
        key: a JAX random key.
        num_components: return exactly this many, even where they overlap. By default density valleys decide.
        covariance: "auto" gives a `Mixture`, whose components have as much shape as their rows can show. "spherical"
            gives a `SphericalMixture` of the same groups.
        sigma: an upper bound on a component's standard deviation in any direction. Lengths are then Euclidean. By
            default each component has its own scale, and each column its own unit.
        degree: of the polynomials that the multifilter trees use; 1 by default.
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
    key = own_key(key)
    (rows, layout), spherical = read_rows(x, sample_weight, share), covariance == "spherical"
    if count is not None and count > len(rows.x):
        raise ValueError(f"num_components={count} is more than the {len(rows.x)} rows.")
    kept_rows = batch_size(len(rows.x), share) if polish else sample_size(rows, share)
    span = span_of(rows.x.shape[1], kept_rows)
    check_degree(degree or 1, span if polish else subspace_rank(share, span))

    sample = take_sample(rows, share, sigma, kept_rows, key, padded=True)
    arguments.require_size_if_traced(size, (sample, key))
    driver = {"compiled": size is not None, "progress": progress}
    if polish:
        audit = None if count else functools.partial(spheres_within, share, degree or 1, key, **driver)
        options = {"count": count, "spherical": spherical, "audit": audit}
        with tqdm(desc="learn_mixture", total=4, unit=" stages", disable=not progress or bool(size)) as bar:
            groups = search(rows, sample, share, key, on_stage=bar.update, **options)
        averages, crowded, classes = groups.averages, groups.crowded, groups.classes
    else:
        (averages, crowded), classes = learn_spheres(rows, sample, share, degree or 1, key, **driver), None
    length = min(size or arguments.LARGEST_SIZE, count or bucket(1 / (HEAVY * share)))
    result = _assemble(sample, averages, classes, crowded, share, count, spherical, length)
    result = layout.label(with_length(result, size), "means")
    warn_unless_ok(result, rows.x, layout.columns)
    return result


@stage("count", "spherical", "length")
def _assemble(
    sample: Sample,
    averages: Averages,
    classes: Gaussians | None,
    crowded: Array,
    share: ArrayLike,
    count: int | None,
    spherical: bool,
    length: int,
) -> Mixture | SphericalMixture:
    """`classes` are the search's, if it ran."""
    frame, (means, variances, mass) = sample.frame, averages
    component = mass >= HEAVY * share
    if classes is None:
        thresholds = jax.lax.stop_gradient(jnp.maximum(root(gate(frame.dim) * variances), 2 * rounding(means) + 1e-12))
        component &= jnp.sum(mass[None] > mass[:, None], axis=1) < (count or len(mass))
    else:
        thresholds = classes.thresholds
        component = (jnp.arange(len(mass)) < count) & (mass > 0) if count else component
    if sample.sigma is not None:
        component &= variances <= (SLACK * sample.sigma) ** 2
    order, valid = heaviest_first(mass, component, length)
    mass, thresholds = jnp.where(valid, mass[order], 0), thresholds[order]
    problems = frame.problems | {
        Status.TOO_FEW_ROWS: jnp.sum(sample.weight > 0, dtype=float) < FEWEST,
        Status.NO_GROUP: ~component.any(),
        Status.SIZE_TOO_SMALL: component.sum() > length,
        Status.WRONG_COUNT: count is not None and component.sum() != count,
        Status.OUT_OF_STEPS: crowded,
    }
    # Identical rows have no spread, but a density needs one.
    sigmas = jnp.maximum(root(variances[order]), 1e-6 * thresholds)
    parameters = means[order] * frame.unit, sigmas * frame.unit, mass
    fields = {
        "valid": valid,
        "thresholds": thresholds * frame.unit,
        "outlier_fraction": jnp.maximum(1 - mass.sum(), 0),
        "code": first_problem(problems),
    }
    if spherical or classes is None:
        return replicate(SphericalMixture(*parameters, **fields), sample.x)
    return replicate(Mixture(*parameters, shapes=frame.lift_shapes(classes.shapes.take(order)), **fields), sample.x)
