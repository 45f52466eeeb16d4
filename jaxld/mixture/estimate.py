"""`learn_mixture`: LearnIdentityCovarianceGMM and LearnSphericalGMM (Section 4) as one pipeline."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from tqdm import tqdm

from jaxld import _arguments
from jaxld._linalg import root
from jaxld._result import Status, first_problem, heaviest_first, warn_unless_ok, with_length
from jaxld._rows import Rows, read_rows
from jaxld._sample import Sample, sample_size, take_sample
from jaxld._sharding import replicate, with_automatic_axes
from jaxld._stage import bucket, stage
from jaxld.groups.em import Labels, Shape, assign
from jaxld.groups.field import Field
from jaxld.groups.finish import finish, outer_distances
from jaxld.groups.members import Members
from jaxld.groups.pieces import HEAVY, Pieces
from jaxld.groups.search import drop_redundant, search, settle
from jaxld.groups.shed import rows_per_piece, shed_junk
from jaxld.groups.subspace import search_in_subspace, search_rank
from jaxld.groups.valleys import join_across_ridges
from jaxld.mixture.components import Components, choose_components
from jaxld.mixture.hypotheses import decode_pieces
from jaxld.mixture.model import SphericalMixture
from jaxld.multifilter.spectral import check_degree, default_degree


@with_automatic_axes
def learn_mixture(
    x: Any,
    min_weight: float,
    *,
    key: PRNGKeyArray,
    num_components: int | None = None,
    sigma: ArrayLike | None = None,
    degree: int | None = None,
    size: int | None = None,
    sample_weight: Any = None,
    progress: bool = False,
) -> SphericalMixture:
    """Every spherical component that holds at least `min_weight` of the rows, with the rest labelled junk.

    Args:
        x: rows, as an array of shape (rows, dim) or (rows,), or a pytree of arrays with a common leading axis.
        min_weight: a lower bound on a component's share of all rows, at least 0.0001.
        key: a JAX random key.
        num_components: return exactly this many, even where they overlap. By default density valleys decide.
        sigma: an upper bound on a component's standard deviation in any direction. By default each has its own scale.
        degree: the highest degree of the multifilters that look inside each provisional component.
        size: pad the components to this length, as `jnp.unique` does. Needed under `jit`, `vmap` and `scan`.
        sample_weight: relative weights of the rows; zero means absent.
        progress: show a progress bar, unless `size` is given.
    """
    share, sigma = _arguments.check_share("min_weight", min_weight), _arguments.check_sigma(sigma)
    size, degree = _arguments.check_size(size), _arguments.optional_count("degree", degree)
    count = _arguments.optional_count("num_components", num_components)
    rows = read_rows(x, sample_weight, share)
    if count is not None and count > len(rows.x):
        raise ValueError(f"num_components={count} is more than the {len(rows.x)} rows.")
    kept_rows = sample_size(rows, share)
    span = min(rows.x.shape[1], kept_rows)
    rank = search_rank(share, span)
    degree = degree or default_degree(rows_per_piece(span, kept_rows), rank, share)
    check_degree(degree, rank)

    keys = list(jax.random.split(key, 7))
    sample = take_sample(rows, share, sigma, kept_rows, keys[0], padded=True)
    _arguments.require_size_if_traced(size, sample)
    with tqdm(desc="learn_mixture", total=4, unit=" stages", disable=not progress or size is not None) as bar:

        def done(stage: Any) -> Any:
            if not bar.disable:
                jax.block_until_ready(stage)
                bar.update()
            return stage

        field, basis = Field.of(sample.x, sample.weight, share, keys[1], 2 * (count or 0)), None
        if rank < span:
            pieces, subspace = search_in_subspace(sample, field, share, keys[2])
            basis = subspace.basis
        else:
            pieces = search(field, Pieces.empty(field.slots, span), keys[3])
        pieces = shed_junk(field, done(pieces), Members.of(field, pieces), sample.frame.dim, keys[4])
        pieces = decode_pieces(sample, field, pieces, Members.of(field, pieces), basis, degree, keys[5])
        pieces = done(drop_redundant(field, settle(field, pieces)))

        widest = math.inf if sample.sigma is None else 1.25 * sample.sigma * math.sqrt(sample.frame.dim / span)
        groups = join_across_ridges(field, pieces, Members.of(field, pieces), widest)
        by_piece = assign(pieces, sample.x, Shape.generous(span))
        chosen = done(choose_components(field, pieces, by_piece, groups, widest, count, keys[6]))
        length = min(size or math.inf, count or bucket(1 / (HEAVY * share)))
        by_sphere = assign(chosen.spheres, sample.x, Shape.gaussian(span))
        result = done(_assemble(rows, sample, chosen, by_piece, by_sphere, count, length))
    result = with_length(result, size)
    warn_unless_ok(result, rows.x, rows.layout.columns)
    return result


@stage("count", "length")
def _assemble(
    rows: Rows,
    sample: Sample,
    components: Components,
    by_piece: Labels,
    by_sphere: Labels,
    count: int | None,
    length: int,
) -> SphericalMixture:
    """Means, sigmas and weights from all the caller's rows, in the full space and the caller's units."""
    frame, spheres = sample.frame, components.spheres
    labels = components.without_junk(by_piece, by_sphere)
    bulk, most = outer_distances(spheres, labels, sample.weight)

    def label_of(x: Array) -> Array:
        by_piece = assign(components.pieces, x, Shape.generous(spheres.dim))
        return components.without_junk(by_piece, assign(spheres, x, Shape.gaussian(spheres.dim))).within(bulk)

    final = finish(rows, sample, spheres, labels.within(bulk), label_of)
    component = final.mass > 0
    order, valid = heaviest_first(final.mass, component, length)
    mass = jnp.where(valid, final.mass[order], 0)
    problems = frame.problems | {
        Status.NO_GROUP: ~component.any(),
        Status.SIZE_TOO_SMALL: component.sum() > length,
        Status.WRONG_COUNT: count is not None and component.sum() != count,
    }
    fit = SphericalMixture(
        rows.layout.restore(final.centre[order] * frame.unit),
        root(Pieces.of(final.mass, final.centre, final.variance).variance[order]) * frame.unit,
        mass,
        valid=valid,
        thresholds=jnp.maximum(bulk, most)[order] * frame.unit,
        outlier_fraction=jnp.maximum(1 - mass.sum(), 0),
        code=first_problem(problems),
        columns=rows.layout.columns,
    )
    return replicate(fit, rows.x)
