"""`list_decode`: the stages, in order."""

import dataclasses
import math
from typing import Any, Literal

import jax
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from tqdm import tqdm

from jaxld import _arguments
from jaxld._result import warn_unless_ok, with_length
from jaxld._rows import read_rows
from jaxld._sample import Sample, sample_size, take_sample
from jaxld._sharding import with_automatic_axes
from jaxld._stage import bucket
from jaxld.decode.assemble import assemble
from jaxld.decode.candidates import Candidates
from jaxld.decode.drivers import run_compiled, run_worklist
from jaxld.decode.naive import naive_clustering
from jaxld.decode.polish import Found, measure, seed_from_leaves
from jaxld.groups.em import Shape, assign
from jaxld.groups.field import Field
from jaxld.groups.members import Members
from jaxld.groups.pieces import Pieces
from jaxld.groups.search import search, settle
from jaxld.groups.shed import shed_junk
from jaxld.groups.subspace import search_in_subspace, search_rank
from jaxld.groups.valleys import Groups, join_across_ridges
from jaxld.multifilter import Tails
from jaxld.multifilter.spectral import check_degree, default_degree


@with_automatic_axes
def list_decode(
    x: Any,
    alpha: float,
    *,
    key: PRNGKeyArray,
    sigma: ArrayLike | None = None,
    degree: int | None = None,
    size: int | None = None,
    sample_weight: Any = None,
    tails: Literal["gaussian", "heavy"] = "gaussian",
    polish: bool = True,
    failure_probability: float = 1e-3,
    progress: bool = False,
) -> Candidates:
    """A short list of means, one of which is that of the real rows, when only a share `alpha` of the rows are real.

    If that share are independent draws from one Gaussian with covariance at most `sigma**2 I`, then whatever the
    other rows are, the true mean is within `radii[i]` of its nearest candidate `i`, except with probability
    `failure_probability`. Without `sigma`, junk can offer any scale, so it is within the radius of some candidate,
    which need not be the nearest. Junk may be added but may not replace chosen real rows, and weights may not depend
    on the real rows' values. docs/algorithm.md says which steps of this are proved and which are calibrated.

    Args:
        x: rows, as an array of shape (rows, dim) or (rows,), or a pytree of arrays with a common leading axis.
        alpha: a lower bound on the share of real rows, at least 0.0001.
        key: a JAX random key.
        sigma: an upper bound on their standard deviation in any direction. If left out, the scales that the data
            suggest are tried, and the guarantee needs the largest of the result's `sigmas` to be such a bound.
        degree: use polynomials up to this degree. Higher costs more and certifies smaller radii at small `alpha`.
            By default it is chosen from the shapes.
        size: pad the list to this length, at most 100,000, as `jnp.unique` does. Needed under `jit`, `vmap` and `scan`.
        sample_weight: relative weights of the rows; zero means absent.
        tails: "heavy" assumes only the covariance bound, not Gaussian tails.
        polish: if false, return the multifilter tree's own answer.
        failure_probability: the chance that the radius may be wrong.
        progress: show a progress bar, unless `size` is given.
    """
    alpha, sigma = _arguments.check_share("alpha", alpha), _arguments.check_sigma(sigma)
    size, degree = _arguments.check_size(size), _arguments.optional_count("degree", degree)
    failure_probability = _arguments.check_failure_probability(failure_probability)
    if tails not in ("gaussian", "heavy"):
        raise ValueError(f'tails must be "gaussian" or "heavy", not {tails!r}.')
    rows = read_rows(x, sample_weight, alpha)
    kept_rows = sample_size(rows, alpha)
    span = min(rows.x.shape[1], kept_rows)
    degree = degree or default_degree(kept_rows, span, alpha)
    check_degree(degree, span)

    keys = list(jax.random.split(key, 8))
    sample = take_sample(rows, alpha, sigma, kept_rows, keys[0], padded=True)
    _arguments.require_size_if_traced(size, sample)
    model = _tails(sample, alpha, failure_probability, tails == "heavy")
    field = Field.of(sample.x, sample.weight, alpha, keys[1])

    def explain(pieces: Pieces, key: PRNGKeyArray) -> tuple[Pieces, Groups, Array, Array]:
        pieces = settle(field, pieces)
        members = Members.of(field, pieces)
        groups = join_across_ridges(field, pieces, members, math.inf)
        return pieces, groups, *measure(sample, field, pieces, members, groups, key)

    pieces = Pieces.empty(field.slots, span)
    if polish or sigma is None:
        if search_rank(alpha, span) < span:
            pieces = search_in_subspace(sample, field, alpha, keys[7])[0]
        pieces = search(field, pieces, keys[2])
        pieces = shed_junk(field, pieces, Members.of(field, pieces), sample.frame.dim, keys[5])
    sigmas = explain(pieces, keys[2])[3] if sample.sigma is None else sample.sigma[None]

    capacity = min(bucket(4 / alpha + 16), 1024) * (2 if sigma is None else 1)
    batch_size = len(field.wide_batch[0])
    roots = naive_clustering(sample.x, sample.weight, sigmas, model, keys[3], capacity=capacity, batch_size=batch_size)
    problem, tree = (sample.x, sample.weight, roots, model, keys[4]), None
    if size is None:
        with tqdm(desc="list_decode", unit=" subsets", disable=not progress) as bar:
            unit = float(sample.frame.unit)
            forest, tree = run_worklist(*problem, degree=degree, capacity=capacity, unit=unit, on_step=bar.update)
    else:
        forest = run_compiled(*problem, degree=degree, capacity=capacity)

    found = None
    if polish:
        pieces, groups, spreads, _ = explain(seed_from_leaves(pieces, forest, alpha), keys[6])
        found = Found(pieces, groups, spreads, assign(pieces, sample.x, Shape.generous(span)))
    length = min(size or math.inf, bucket(4 / alpha + 8))
    result = with_length(assemble(rows, sample, forest, found, sigmas, model, alpha, length), size)
    result = dataclasses.replace(result, tree=tree)
    warn_unless_ok(result, rows.x, rows.layout.columns)
    return result


@jax.jit(static_argnames="heavy")
def _tails(sample: Sample, alpha: float, failure_probability: float, heavy: bool) -> Tails:
    return Tails.of(sample.weight, alpha, sample.frame.dim, failure_probability, step=sample.step, heavy=heavy)
