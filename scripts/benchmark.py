"""Error and time beside other clusterers. Run it on a quiet machine.

python scripts/benchmark.py decode mixture mean   # against scikit-learn, and faiss and ott-jax if installed
python scripts/benchmark.py location              # robust_mean beside MinCovDet on measured data
python scripts/benchmark.py device                # beside 25 plain Lloyd passes on the default device
python scripts/benchmark.py batched               # many small problems under vmap
python scripts/benchmark.py cold                  # first calls, with and without jit, each in a new process
python scripts/benchmark.py growth                # time against rows, dimension, 1 / alpha and degree
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.covariance import MinCovDet
from sklearn.datasets import load_iris, load_wine
from sklearn.mixture import GaussianMixture

import jaxld
from jaxld import datasets

KEY = jax.random.key(0)
DECODE = {name: (20_000, 64, 0.05) for name in ("decoys", "far_junk", "fog", "spikes", "crumbs", "line")}
DECODE["hidden"] = (100_000, 32, 0.01)
MIXTURES = {  # min_weight, then rows, dim, components, separation, then options
    "close": (0.02, (65_536, 64, 32, 5), {}),
    "scales": (0.04, (65_536, 64, 12, 8), {"sigmas": np.geomspace(0.05, 5, 12)}),
    "dirty": (0.04, (65_536, 64, 16, 10), {"junk": 0.1}),
    "wide": (0.05, (40_000, 1024, 10, 9), {}),
    "many": (0.003, (128_000, 16, 256, 7), {}),
}
HDBSCAN_ROWS = 4_000  # its time grows as the square of the rows, so it gets a sample


def timed(call: Callable[[], Any], repeats: int = 3, warm_up: bool = True) -> tuple[float, Any]:
    """The median time and the last result."""
    times, result = [], None
    for _ in range(repeats + warm_up):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return float(np.median(times[warm_up:])), result


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def faiss_centres(x: np.ndarray, count: int, all_rows: bool) -> np.ndarray:
    import faiss

    model = faiss.Kmeans(x.shape[1], count, seed=0, max_points_per_centroid=len(x) if all_rows else 256)
    model.train(x)
    return model.centroids


@jax.jit(static_argnums=1)
def ott_centres(x: np.ndarray, count: int) -> jax.Array:
    from ott.tools.k_means import k_means

    return k_means(x, count, n_init=1, rng=KEY).centroids


def hdbscan_centres(x: np.ndarray, share: float) -> np.ndarray:
    x = x[:HDBSCAN_ROWS]
    labels = HDBSCAN(int(share * len(x) / 2), min_samples=10, copy=True).fit_predict(x)
    return np.array([x[labels == j].mean(0) for j in range(labels.max() + 1)] or [x.mean(0)])


def peers(with_hdbscan: bool) -> dict[str, Callable[[np.ndarray, int, float], Any]]:
    """Each takes the rows, the true count and the least share, and returns centres."""
    found = {
        "GaussianMixture": lambda x, k, _: (
            GaussianMixture(k, covariance_type="spherical", random_state=0).fit(x.astype(float)).means_
        ),
        "KMeans": lambda x, k, _: KMeans(k, random_state=0).fit(x).cluster_centers_,
    }
    if importlib.util.find_spec("faiss"):
        found["faiss"] = lambda x, k, _: faiss_centres(x, k, False)
        found["faiss, all rows"] = lambda x, k, _: faiss_centres(x, k, True)
    if importlib.util.find_spec("ott"):
        found["ott-jax"] = lambda x, k, _: ott_centres(x, k)
    return found | ({"HDBSCAN": lambda x, _, share: hdbscan_centres(x, share)} if with_hdbscan else {})


def worst_error(centres: Any, means: Any, sigmas: Any) -> float:
    return (np.linalg.norm(np.asarray(means)[:, None] - np.asarray(centres), axis=-1).min(1) / sigmas).max()


def compare(problems: list[tuple], methods: dict[str, Callable[..., Any]]) -> None:
    """The worst true mean's error in its sigma, and then the warm times."""
    header("error", "oracle", *methods)
    times = np.zeros((len(problems), len(methods)))
    for i, (name, x, labels, means, sigmas, count, share) in enumerate(problems):
        found = [[x[labels == j].mean(0) for j in range(len(means))]]
        for j, (method, fit) in enumerate(methods.items()):
            call = functools.partial(fit, x, count, share)
            times[i, j], centres = timed(call, 3 if "jaxld" in method else 1, "jax" in method)
            found.append(centres)
        row(name, *(f"{worst_error(centres, means, sigmas):.2f}" for centres in found))
    header("seconds", *methods)
    for problem, took in zip(problems, times, strict=True):
        row(problem[0], *(f"{each:.2f}" for each in took))
    typical = np.exp(np.log(times).mean(0))
    typical /= typical[list(methods).index("GaussianMixture")]
    row("over GaussianMixture's", *(f"{each:.2f}" for each in typical))


def decode() -> None:
    problems = []
    for name, (rows, dim, alpha) in DECODE.items():
        data = datasets.corrupted_gaussian(KEY, rows, dim, alpha, name)
        problems.append((name, data.x, data.is_inlier - 1, data.mean[None], 1, round(1 / alpha), alpha))

    def natural(x: np.ndarray, _: int, alpha: float, size: int | None = None) -> jax.Array:
        return jaxld.list_decode(x, alpha, sigma=1.0, size=size, key=KEY).means

    ours = {"jaxld": natural, "jaxld under jit": jax.jit(functools.partial(natural, size=32), static_argnums=(1, 2))}
    compare(problems, ours | peers(with_hdbscan=False))


def mixture() -> None:
    problems = []
    for name, (share, shape, options) in MIXTURES.items():
        data = datasets.spherical_mixture(KEY, *shape, **options)
        means, sigmas = np.asarray(data.model.means), np.asarray(data.model.sigmas)
        problems.append((name, data.x, data.labels, means, sigmas, len(means), share))
    ours = {"jaxld": lambda x, _, share: jaxld.learn_mixture(x, share, key=KEY).means}
    compare(problems, ours | peers(with_hdbscan=True))


def mean() -> None:
    data = datasets.corrupted_gaussian(KEY, 40_000, 128, 0.8, "many_directions")
    x = jax.device_put(data.x)
    took, result = timed(lambda: jaxld.robust_mean(x, 0.2, sigma=1.0, key=KEY), 7)
    covariance = timed(lambda: np.cov(data.x, rowvar=False), 7)[0]
    header("robust_mean's error", "the plain mean's", "time", "time / numpy.cov's")
    errors = (f"{np.linalg.norm(estimate - data.mean):.2f}" for estimate in (result.mean, data.x.mean(0)))
    row(*errors, f"{took:.3f} s", f"{took / covariance:.1f}")


def location() -> None:
    """Each set's largest class, with a fifth of its rows spoiled. Mahalanobis errors, as means over ten draws."""
    header("data", "junk", "robust_mean", "MinCovDet", "plain mean")
    for name, load in {"iris": load_iris, "wine": load_wine}.items():
        x, labels = load(return_X_y=True)
        own, others = (x[(labels == np.bincount(labels).argmax()) == side] for side in (True, False))
        precision, bad, dim, rng = np.linalg.inv(np.cov(own.T)), len(own) // 5, x.shape[1], np.random.default_rng(0)
        for kind in ("none", "another class", "uniform", "one column shifted"):
            errors = []
            for _ in range(10):
                rows = rng.permutation(own)
                rows[:bad] = {
                    "none": rows[:bad],
                    "another class": rng.permutation(others)[:bad],
                    "uniform": own.min(0) + np.ptp(own, axis=0) * rng.uniform(-0.5, 1.5, (bad, dim)),
                    "one column shifted": rows[:bad] + 6 * own.std(0) * (np.arange(dim) == rng.integers(dim)),
                }[kind]
                peer = MinCovDet(random_state=0).fit(rows / own.std(0)).location_ * own.std(0)
                gaps = np.array([jaxld.robust_mean(rows, 0.25, key=KEY).mean, peer, rows.mean(0)])
                gaps -= rows[bad * (kind != "none") :].mean(0)
                errors.append(np.sqrt(np.sum(gaps @ precision * gaps, axis=1)))
            row(name, kind, *(f"{error:.2f}" for error in np.mean(errors, axis=0)))


@jax.jit(static_argnums=1)
def lloyd(x: jax.Array, count: int) -> jax.Array:
    def step(_: int, centres: jax.Array) -> jax.Array:
        own = jax.nn.one_hot(jnp.argmin(jnp.sum(centres**2, axis=1) - 2 * x @ centres.T, axis=1), count)
        return own.T @ x / jnp.maximum(own.sum(0), 1)[:, None]

    return jax.lax.fori_loop(0, 25, step, x[:count])


def device() -> None:
    """The rows are on the device already. A CPU gets a tenth of the large problem's."""
    large = 10**6 if jax.default_backend() == "cpu" else 10**7
    problems = {
        "crumbs": (datasets.corrupted_gaussian(KEY, 20_000, 64, 0.05, "crumbs"), 0.05, 20),
        "dirty": (datasets.spherical_mixture(KEY, 65_536, 64, 16, 10, junk=0.1), 0.04, 16),
        f"{large:,} by 128": (datasets.spherical_mixture(KEY, large, 128, 16, 10, junk=0.1), 0.04, 16),
    }
    header("problem", "jaxld", "25 Lloyd passes", "ratio", "same bits twice")
    for name, (data, share, count) in problems.items():
        estimator = functools.partial(jaxld.list_decode, sigma=1.0) if name == "crumbs" else jaxld.learn_mixture
        call = functools.partial(estimator, x := jax.device_put(data.x), share, key=KEY)
        (ours, result), plain = timed(call), timed(functools.partial(lloyd, x, count))[0]
        row(name, f"{ours:.3f} s", f"{plain:.3f} s", f"{ours / plain:.1f}", np.array_equal(result.means, call().means))


def batched() -> None:
    """Many small problems under vmap, which is what a GPU is for here, and the same problems one after another."""
    count = 8 if jax.default_backend() == "cpu" else 256
    x = np.stack([datasets.spherical_mixture(key, 1000, 16, 4, 10, junk=0.1).x for key in jax.random.split(KEY, count)])
    fits = {
        "list_decode": lambda x: jaxld.list_decode(x, 0.1, size=16, key=KEY).means,
        "learn_mixture": lambda x: jaxld.learn_mixture(x, 0.1, size=16, key=KEY).means,
        "robust_mean": lambda x: jaxld.robust_mean(x, 0.2, key=KEY).mean,
    }
    header(f"{count} problems of 1,000 by 16", "first call under vmap", "later calls", "in turn, without jit")
    for name, fit in fits.items():
        call = functools.partial(jax.jit(jax.vmap(fit), compiler_options=jaxld.COMPILER_OPTIONS), x)
        times = timed(call, 1, warm_up=False)[0], timed(call)[0], timed(lambda fit=fit: [fit(one) for one in x], 1)[0]
        row(name, *(f"{took:.2f} s" for took in times))


FIRST_CALLS = {
    "list_decode": lambda x, size: jaxld.list_decode(x, 0.1, size=size, key=KEY),
    "learn_mixture": lambda x, size: jaxld.learn_mixture(x, 0.1, size=size, key=KEY),
    "certify": lambda x, size: jaxld.certify(x, x[:8], 0.1, sigma=1.0, key=KEY),
    "robust_mean": lambda x, size: jaxld.robust_mean(x, 0.2, key=KEY),
}


def first_call(name: str, mode: str) -> str:
    x = datasets.spherical_mixture(KEY, 2000, 64, 1 if name == "robust_mean" else 5, 10, junk=0.1).x
    fit = functools.partial(FIRST_CALLS[name], size=None if mode == "eager" else 32)
    call = {"eager": fit, "jit": jax.jit(fit), "options": jax.jit(fit, compiler_options=jaxld.COMPILER_OPTIONS)}[mode]
    return f"{timed(lambda: call(x), 1, warm_up=False)[0]:.1f} s, then {1e3 * timed(lambda: call(x))[0]:.0f} ms"


def cold() -> None:
    header("2,000 rows, 64 columns", "without jit", "under jit", "under jit, with `COMPILER_OPTIONS`")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # for the new processes, before they compile anything
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in FIRST_CALLS:
            row(name, *(pool.submit(first_call, name, mode).result() for mode in ("eager", "jit", "options")))


def growth() -> None:
    """One thing at a time, on 0.5 / alpha groups that are 10 apart, and 10% junk."""
    base = {"rows": 100_000, "dim": 16, "alpha": 0.05, "degree": 1}
    steps = {"rows": (1_000_000, 10_000_000), "dim": (128, 1024), "alpha": (0.015, 0.005), "degree": (2, 3)}
    header(*base, "list_decode", "learn_mixture")
    for change in [{}, *({name: value} for name, values in steps.items() for value in values)]:
        rows, dim, alpha, degree = (base | change).values()
        data = datasets.spherical_mixture(KEY, rows, dim, round(0.5 / alpha), 10, junk=0.1)
        x, cells = jax.device_put(data.x), []
        fits = functools.partial(jaxld.list_decode, sigma=1.0, degree=degree), jaxld.learn_mixture
        for fit in fits[: 1 if degree > 1 else 2]:
            took = timed(functools.partial(fit, x, alpha, key=KEY), 2)[0]
            cells.append(f"{took:.2f} s")
        row(f"{rows:,}", dim, alpha, degree, *cells, *[""] * (degree > 1))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (decode, mixture, mean, location, device, batched, cold, growth)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", metavar="part", default=["decode", "mixture", "mean"], help=", ".join(parts)
    )
    warnings.filterwarnings("ignore", module="sklearn")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for part in parser.parse_args().parts:
        parts[part]()
