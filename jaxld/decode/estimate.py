"""`list_decode`: the stages, in order."""

from typing import Any, Literal

from jaxtyping import ArrayLike, PRNGKeyArray

from jaxld._core import arguments
from jaxld._core.keys import own_key
from jaxld._core.result import warn_unless_ok, with_columns, with_fields, with_length
from jaxld._core.rows import read_rows
from jaxld._core.sharding import on_any_mesh
from jaxld._core.stage import bucket
from jaxld.decode.assemble import as_candidates, reduce_list
from jaxld.decode.candidates import Candidates, read_trusted, with_trusted_radius
from jaxld.decode.classes import measure_classes
from jaxld.decode.forest import grow_forest
from jaxld.decode.guesses import guess_sigmas
from jaxld.decode.hidden import with_hidden_spheres
from jaxld.decode.radii import radii_of
from jaxld.decode.settings import Settings, prepare
from jaxld.decode.spheres import seed_count
from jaxld.decode.trusted import with_trusted_group
from jaxld.search import HEAVY, search

SEARCHED = 0.75  # of alpha, which may be the real rows' very share; a batch may show two deviations less


@on_any_mesh
def list_decode(
    x: Any,
    alpha: float,
    *,
    key: PRNGKeyArray,
    sigma: ArrayLike | None = None,
    trusted: Any = None,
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
    `failure_probability`. Without `sigma`, the same holds among the candidates whose `sigmas` are at least the real
    rows' spread. Junk may be added but may not replace chosen real rows, weights may not depend on the real rows'
    values, and no row may depend on `key`. docs/algorithm.md has the proof.

    Args:
        x: rows, as an array of shape (rows, dim) or (rows,), or a pytree of arrays with a common leading axis.
            A row with NaN is junk, and the status says so if over 5% of the rows lack only some of their values.
        alpha: a lower bound on the share of real rows, at least 0.0001.
        key: a JAX random key.
        sigma: an upper bound on their standard deviation in any direction. If left out, the scales that the data
            suggest are tried, and the guarantee needs the largest of the result's `sigmas` to be such a bound.
        trusted: a few rows known to be real, in the form of `x`. They steer the search: `means[0]` is then their
            group, and `radii[0]` holds for it. They need not be fresh, and enter no mean.
        degree: use polynomials up to this degree. Higher costs more and certifies smaller radii at small `alpha`.
            By default it is chosen from the shapes.
        size: pad the list to this length, at most 100,000, as `jnp.unique` does. Needed under `jit`, `vmap` and `scan`.
        sample_weight: relative weights of the rows; zero means absent.
        tails: "heavy" assumes only the covariance bound, not Gaussian tails.
        polish: if false, return the multifilter tree's own answer.
        failure_probability: the chance that the radius may be wrong.
        progress: show a progress bar, unless `size` is given.
    """
    alpha, sigma = arguments.check_share("alpha", alpha), arguments.check_sigma(sigma)
    size = arguments.check_size(size)
    key = own_key(key)
    given, layout = read_rows(x, sample_weight, alpha)
    settings = Settings.of(given, alpha, degree, tails, failure_probability)
    if trusted is not None:
        if not polish:
            raise ValueError("trusted rows steer the search, which polish=False leaves out. Use select on the result.")
        trusted = read_trusted("trusted", trusted, layout.template(), layout.columns)
        settings = settings._replace(failure_probability=settings.failure_probability / 2)  # half for their radius
    rows, sample, problem = prepare(given, sigma, settings, key)
    arguments.require_size_if_traced(size, (sample, trusted, key))

    # The search's classes, and the guesses of sigma.
    found = classes = None
    if polish or sigma is None:
        found = search(rows, sample, SEARCHED * alpha, key, clumpy=True)
        classes = measure_classes(sample, found, alpha, key)
    guesses = guess_sigmas(sample, alpha, key, classes and classes.spreads) if sigma is None else sample.guesses

    # The multifilter trees, which confine the true mean to their leaves.
    forest, tree = grow_forest(problem, guesses, alpha, settings.degree, traceable=bool(size), progress=progress)

    # The list. No radius rests on how it is chosen.
    entries, unexplained, shapes, unmatched = None, sample.weight, None, False
    if polish and found and classes:
        seeds = seed_count(alpha)
        entries = with_hidden_spheres(classes.entries, rows, sample, found, forest, guesses, alpha, seeds, key)
        unexplained, shapes = classes.unexplained, found.components.shapes
        if trusted is not None:
            entries, unmatched = with_trusted_group(entries, rows, sample, found, trusted, alpha)
    length = min(size or arguments.LARGEST_SIZE, bucket(4 / alpha + 8))
    reduced = reduce_list(entries, unexplained, rows, sample, forest, guesses, alpha, length)

    radii = radii_of(reduced.listed, problem, forest, alpha, groups=bucket(1 / (HEAVY * alpha), 2))
    result = as_candidates(reduced, radii, shapes, sample, forest, problem.tails, alpha, unmatched)
    result = with_columns(result, given.x.shape[1])
    if trusted is not None:
        result = with_trusted_radius(result, settings.failure_probability, trusted)
    tree = None if tree is None else tree.scaled(float(sample.frame.unit))
    result = layout.label(with_fields(with_length(result, size), tree=tree), "means")
    warn_unless_ok(result, given.x, layout.columns)
    return result
