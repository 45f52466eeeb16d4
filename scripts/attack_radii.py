"""Attack every radius on seeded random problems: `python scripts/attack_radii.py [problems] [first seed]`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxld
from jaxld._core.keys import own_key
from jaxld._core.rows import read_rows
from jaxld._core.stage import stage
from jaxld.decode.settings import Settings, prepare
from jaxld.decode.voronoi import voronoi_balls

SHAPES = [(2000, 8, 0.1), (600, 40, 0.25), (4000, 2, 0.04)]  # rows, columns and alpha


class Case(NamedTuple):
    rng: np.random.Generator
    key: Any
    rows: int
    dim: int
    alpha: float


def directions(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    vectors = rng.standard_normal((count, dim))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def junk_for(rng: np.random.Generator, real: np.ndarray, count: int) -> np.ndarray:
    """Junk that has seen the real rows, which are centred on zero."""
    dim, groups = real.shape[1], rng.choice([1, 2, 5, 20])
    noise, label = rng.standard_normal((count, dim)) * rng.choice([0.01, 0.5, 1, 2]), rng.integers(groups, size=count)
    distances = np.exp(rng.uniform(0, 3.5, (groups, 1)))
    own_axes = (
        np.linalg.eigh(real.T @ real)[1].T[::-1][np.arange(groups) // 2 % dim] * (-1) ** np.arange(groups)[:, None]
    )
    along = real @ (axis := directions(rng, 1, dim)[0])
    tail = real[along >= np.quantile(along, rng.uniform(0.5, 0.99))]
    attacks = [
        noise + (distances * directions(rng, groups, dim))[label],
        noise + (distances * own_axes)[label],
        noise + np.outer(rng.uniform(rng.choice([-20, 0, 3]), 20, count), axis),
        noise + distances[0] * directions(rng, count, dim),
        tail[rng.integers(len(tail), size=count)] + rng.choice([0, 1, 3]) * axis,
        real[rng.integers(len(real), size=count)] + (distances * directions(rng, groups, dim))[label],
    ]
    return attacks[rng.integers(len(attacks))]


def real_rows(rng: np.random.Generator, count: int, dim: int, degenerate: bool) -> np.ndarray:
    """A Gaussian with covariance at most I. A `degenerate` one is flat, tight, or one point repeated."""
    scales = rng.uniform(rng.choice([0, 1]), 1, dim)
    if degenerate:
        scales *= [np.arange(dim) < rng.integers(1, dim), 10 ** rng.uniform(-8, -2), 0][rng.integers(3)]
    return rng.standard_normal((count, dim)) * scales


def draw(
    case: Case, share: float, heavy: bool = False, degenerate: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows and weights, of which `share` belongs to real rows with covariance at most I; and ten more real rows."""
    rng, count = case.rng, int(np.ceil(share * case.rows))
    real = real_rows(rng, count + 10, case.dim, degenerate)
    if heavy:
        real /= np.sqrt(rng.chisquare(3, (len(real), 1)))
    x = np.concatenate([real[:count], junk_for(rng, real[:count], case.rows - count)])
    weight = np.exp(rng.choice([0, 0, 0.3, 1]) * rng.standard_normal(case.rows))
    weight[:count] *= share / weight[:count].sum()
    weight[count:] *= (1 - share) / weight[count:].sum()
    return np.float32(x), weight, np.float32(real[count:])


def nearest_ratio(means: Any, radii: Any) -> float:
    """The error of the centre nearest to zero over its radius. To rule that centre out is a failure too."""
    errors = np.linalg.norm(means, axis=1)
    radius = np.asarray(radii)[errors.argmin()] if len(errors) else np.inf
    return errors.min() / radius if np.isfinite(radius) else np.inf


def listed(**options: Any) -> Callable[[Case], float]:
    def attack(case: Case) -> float:
        x, weight, trusted = draw(case, case.alpha, options.get("tails") == "heavy")
        result = jaxld.list_decode(x, case.alpha, sigma=1.0, sample_weight=weight, key=case.key, **options)
        if not result.ok and np.isinf(result.radii).all() and len(result.radii):
            return np.nan
        error = np.linalg.norm(result.means[result.select(trusted[:3])])
        return max(nearest_ratio(result.means, result.radii), error / float(result.selected_radius(trusted[:3])))

    return attack


def without_sigma(case: Case) -> float:
    """The real rows' largest spread is at most 1, and the guarantee is for the candidates whose sigma reaches that."""
    x, weight, _ = draw(case, case.alpha)
    result = jax.device_get(jaxld.list_decode(x, case.alpha, sample_weight=weight, key=case.key))
    wide = result.sigmas >= 1
    return nearest_ratio(result.means[wide], result.radii[wide]) if wide.any() else np.nan


def with_trusted_rows(case: Case) -> float:
    x, weight, trusted = draw(case, case.alpha)
    result = jaxld.list_decode(x, case.alpha, trusted=trusted[:5], sample_weight=weight, key=case.key)
    return np.linalg.norm(result.means[0]) / float(result.radii[0])


def any_centres(case: Case) -> float:
    x, weight, _ = draw(case, case.alpha)
    centres = x[case.rng.integers(len(x), size=8)] * case.rng.choice([0.1, 1], (8, 1))
    return nearest_ratio(
        centres, jaxld.certify(x, centres, case.alpha, sigma=1.0, sample_weight=weight, key=case.key).radii
    )


BALLS = stage("batch_size")(voronoi_balls)


def split_among_cells(case: Case) -> float:
    """The Voronoi certificate alone. Cells meet inside the real rows, along their widest split, and junk fills them."""
    rng, cells, count = case.rng, case.rng.choice([1, 2, 3, 8]), int(np.ceil(case.alpha * case.rows))
    real, ways = real_rows(rng, count, case.dim, degenerate=False), directions(rng, cells, case.dim)
    for _ in range(10):  # spherical k-means
        ways = 1e-6 * ways + np.eye(cells)[np.argmax(real @ ways.T, axis=1)].T @ real
        ways /= np.linalg.norm(ways, axis=1, keepdims=True)
    # The corner where the cells meet moves from the real mean to well outside the real rows.
    centres = rng.uniform(2, 12) * ways
    centres -= rng.uniform(0, 1) * centres[0]
    noise = rng.choice([0.01, 1, 2]) * rng.standard_normal((case.rows - count, case.dim))
    junk = centres[rng.integers(cells, size=len(noise))] + noise
    junk[int(rng.uniform() * len(junk)) :] *= 1000
    weight = np.exp(rng.choice([0, 0, 0.3, 1]) * rng.standard_normal(case.rows))
    mean = rng.choice([0, 1e4]) * directions(rng, 1, case.dim)  # far from zero, float32 is coarse

    weight[:count] *= case.alpha / (1 - case.alpha) * weight[count:].sum() / weight[:count].sum()
    rows = read_rows(np.float32(np.r_[real, junk] + mean), weight, case.alpha)[0]
    _, sample, problem = prepare(rows, 1.0, Settings.of(rows, case.alpha, 1, "gaussian", 1e-3), own_key(case.key))
    unit, padding = float(sample.frame.unit), ((0, 8 - cells), (0, sample.x.shape[1] - case.dim))
    given = np.pad(np.float32((centres + mean) / unit), padding)
    balls = jax.device_get(BALLS(problem, given, np.arange(8) < cells, sample.sigma, 2048))
    errors = np.linalg.norm(balls.centres[:, : case.dim] - mean / unit, axis=1)
    return (
        np.nan
        if np.isposinf(balls.radii).any()
        else np.min(errors / balls.radii, where=balls.radii > 0, initial=np.inf)
    )


def degenerate_group(degree: int) -> Callable[[Case], float]:
    """Higher degrees run only on nodes that are mostly junk, so `alpha` is also understated, to make them run."""

    def attack(case: Case) -> float:
        case = case._replace(dim=min(case.dim, 8 if degree < 4 else 4))
        x, weight, _ = draw(case, case.rng.choice([case.alpha, 0.5]), degenerate=True)
        x += (shift := np.float32(case.rng.choice([0, 10]) * directions(case.rng, 1, case.dim)))
        centres = case.rng.choice([1, 50]) * directions(case.rng, 4, case.dim)
        options = {"sigma": 1.0, "degree": degree, "sample_weight": weight, "key": case.key}
        return nearest_ratio(centres, jaxld.certify(x, centres + shift, case.alpha / 2, **options).radii)

    return attack


def minority(sigma: float | None) -> Callable[[Case], float]:
    def attack(case: Case) -> float:
        eps = case.rng.uniform(0.01, 0.45)
        x, weight, _ = draw(case, 1 - eps)
        result = jaxld.robust_mean(x, eps, sigma=sigma, sample_weight=weight, key=case.key)
        return np.linalg.norm(result.mean) / float(result.radius)

    return attack


def components(case: Case) -> float:
    """Three far Gaussians of any shape. The junk among the fresh rows repeats one side of each."""
    rng, dim, label = case.rng, case.dim, np.arange(case.rows) % 3
    means = np.outer(np.arange(3), rng.uniform(10, 30) * directions(rng, 1, dim))
    scales = rng.uniform(rng.choice([0.3, 1]), 1, (3, dim))
    x, fresh = means[label] + scales[label] * rng.standard_normal((2, case.rows, dim))
    along, eps = (fresh - means[label]) @ directions(rng, 1, dim)[0], rng.uniform(0.01, 0.2)
    for j in range(3):
        own = np.flatnonzero(label == j)
        fresh[own[: int(0.8 * eps * len(own))]] = fresh[own[np.argsort(along[own])[int(0.95 * len(own))]]]
    fit = jaxld.learn_mixture(np.float32(x), case.alpha, key=case.key)
    errors = np.linalg.norm(np.asarray(fit.means)[:, None] - means, axis=2).min(1)
    return np.max(errors / np.asarray(fit.certify(np.float32(fresh), eps, key=case.key)))


# Each with its percentage of the problems. The search takes most of the time, and no radius rests on it.
ATTACKS = {
    "list_decode": (listed(), 2),
    "list_decode, no sigma": (without_sigma, 2),
    "list_decode, trusted rows": (with_trusted_rows, 2),
    "list_decode, polish=False": (listed(polish=False), 20),
    "the same, degree=2": (listed(polish=False, degree=2), 6),
    "the same, heavy tails": (listed(polish=False, tails="heavy"), 10),
    "the same, size=2": (listed(polish=False, size=2), 10),
    "certify": (any_centres, 16),
    **{f"the same, flat or tight inliers, degree={d}": (degenerate_group(d), 3) for d in (1, 2, 3, 4)},
    "the Voronoi certificate alone": (split_among_cells, 20),
    "robust_mean": (minority(1.0), 15),
    "robust_mean, no sigma": (minority(None), 15),
    "Mixture.certify": (components, 2),
}


def ratios(name: str, shape: tuple[int, int, float], seeds: range) -> np.ndarray:
    """Error over radius for each seed; NaN where the result says that it claims nothing."""
    with warnings.catch_warnings(action="ignore"):
        return np.array([ATTACKS[name][0](Case(np.random.default_rng(s), jax.random.key(s), *shape)) for s in seeds])


if __name__ == "__main__":
    problems, first = (*map(int, sys.argv[1:]), *(10_000, 0)[len(sys.argv) - 1 :])
    failed = False
    print("| radius | problems | no claim | failures | worst error / radius |\n|---|---|---|---|---|")
    for name, (_, percentage) in ATTACKS.items():
        seeds = range(first, first := first + -(-problems * percentage // 100))
        shapes = SHAPES if percentage > 5 else SHAPES[:1]  # a few problems are not worth more compilations
        found = np.concatenate([ratios(name, shape, seeds[i :: len(shapes)]) for i, shape in enumerate(shapes)])
        figures = len(found), np.isnan(found).sum(), np.sum(found > 1), f"{np.nanmax(found):.2f}"
        print("|", " | ".join(map(str, (name, *figures))), "|", flush=True)
        failed |= np.any(found > 1)
    sys.exit(int(failed))
