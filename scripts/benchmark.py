"""Error, list length, time and memory beside other clusterers. Run it on a quiet machine.

python scripts/benchmark.py decode mixture mean   # against scikit-learn, and faiss and ott-jax if installed
python scripts/benchmark.py measured              # agreement with the labels of measured data
python scripts/benchmark.py location              # robust_mean beside MinCovDet on measured data
python scripts/benchmark.py device                # beside 25 plain Lloyd passes on the default device
python scripts/benchmark.py lanes                 # the trees of several guesses stepped together, and in turn
python scripts/benchmark.py cold                  # first-call time and peak memory, each in a new process
python scripts/benchmark.py stages                # the main stages against this machine's peaks
python scripts/benchmark.py growth                # time against rows, dimension, 1 / alpha and degree
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import resource
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.covariance import MinCovDet
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import jaxld
from jaxld import datasets, multifilter
from jaxld._core.rows import read_rows
from jaxld._core.sample import take_sample
from jaxld.decode.forest import plant, tails_of
from jaxld.decode.walk import Problem, run_worklist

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


def measured() -> None:
    """Labelled data that scikit-learn ships, as it is and spoiled. Peers get standardised columns.

    Figures are means over five draws.
    """
    header("data", "jaxld", "KMeans", "GaussianMixture", "HDBSCAN")
    for name, load in {"iris": load_iris, "wine": load_wine, "digits": load_digits}.items():
        x, labels = load(return_X_y=True)
        count, share = labels.max() + 1, np.bincount(labels).min() / len(x) / 2
        for spoiled in (False, True):
            scores = []
            for seed in range(5):
                rng, rows = np.random.default_rng(seed), x
                if spoiled:  # a fifth more rows, uniform over twice the range; then each column in its own unit
                    junk = x.min(0) + np.ptp(x, axis=0) * rng.uniform(-0.5, 1.5, (len(x) // 5, x.shape[1]))
                    rows = np.concatenate([x, junk]) * 10 ** rng.uniform(-2, 2, x.shape[1])
                standard = StandardScaler().fit_transform(rows)
                found = [
                    jaxld.learn_mixture(rows, share, key=jax.random.key(seed)).predict(rows),
                    KMeans(count, n_init=10, random_state=seed).fit_predict(standard),
                    GaussianMixture(count, random_state=seed).fit_predict(standard),
                    HDBSCAN(int(share * len(x)), min_samples=10, copy=True).fit_predict(standard),
                ]
                scores.append([adjusted_rand_score(labels, np.asarray(each)[: len(x)]) for each in found])
            row(name + ", mixed units and junk" * spoiled, *(f"{score:.2f}" for score in np.mean(scores, axis=0)))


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


def lanes() -> None:
    """Twelve groups at four scales, with a guess for each scale."""
    sigmas = np.geomspace(0.1, 3, 4, dtype=np.float32)
    x = datasets.spherical_mixture(KEY, 20_000, 32, 12, 16, sigmas=np.repeat(sigmas, 3)).x
    sample = take_sample(read_rows(x, None, 0.05)[0], 0.05, None, len(x), KEY, padded=True)
    tails = tails_of(sample, 0.05, 1e-3, False)
    problem = Problem(sample.x, sample.weight, plant(sample, sigmas / sample.frame.unit, tails, 0.05, KEY), tails, KEY)
    header("nodes stepped together", "nodes", "time")
    for count in (1, 2, 4):
        took, (_, tree) = timed(functools.partial(run_worklist, problem, 1, 256, count, 1.0, int))
        row(count, len(tree), f"{took:.2f} s")


def first_call(name: str) -> tuple[str, ...]:
    x = datasets.corrupted_gaussian(KEY, 20_000, 64, 0.05 if name != "robust_mean" else 0.95, "crumbs").x
    call = functools.partial(getattr(jaxld, name), x, 0.05, sigma=1.0, key=KEY)
    cold, warm = timed(call, 1, warm_up=False)[0], timed(call, warm_up=False)[0]
    return name, f"{cold:.1f} s", f"{warm:.2f} s", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"


def cold() -> None:
    header("estimator", "first call", "later calls", "peak memory of the process")
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # for the new processes, before they compile anything
    # A spawned process would inherit this one's peak memory, and JAX must not start before a fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([])
    for name in ("list_decode", "learn_mixture", "robust_mean"):
        with ProcessPoolExecutor(1, context) as pool:
            row(*pool.submit(first_call, name).result())
    command = [sys.executable, Path(__file__).with_name("quickstart.py")]
    took = timed(lambda: subprocess.run(command, capture_output=True, check=True), warm_up=False)[0]
    row("the whole quickstart", f"{took:.1f} s", "", "")


def stages() -> None:
    rows, dim = 65_536, 64
    square, long = jnp.ones((2048, 2048)), jnp.ones(2**26)
    flops = 2 * 2048**3 / timed(functools.partial(jax.jit(jnp.matmul), square, square))[0]
    bandwidth = long.nbytes / timed(functools.partial(jax.jit(jnp.sum), long))[0]
    x, weight = jax.random.normal(KEY, (rows, dim)), jnp.full(rows, 1 / rows)
    subset = multifilter.Subset.of(x, weight, 1.0, 1.0, multifilter.Tails.of(weight, 0.05, dim))
    calls = {  # the call, its necessary multiplications for each entry of x, and its necessary passes over x
        "spectral check, degree 1": (lambda: multifilter.spectral_check(subset, 1, KEY), dim, 1),
        "spectral check, degree 2": (lambda: multifilter.spectral_check(subset, 2, KEY), 46 * 2 * dim, 46),
        "BasicMultifilter, 12 directions": (lambda: multifilter.linear_multifilter(subset, jnp.eye(12, dim)), 12, 1),
    }
    header("stage", "time", f"of {flops / 1e9:.0f} GFLOP/s", f"of {bandwidth / 1e9:.0f} GB/s")
    for name, (call, products, passes) in calls.items():
        took = timed(call)[0]
        shares = 2 * products * x.size / took / flops, passes * x.nbytes / took / bandwidth
        row(name, f"{1e3 * took:.1f} ms", *(f"{share:.0%}" for share in shares))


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
    parts = {
        part.__name__: part for part in (decode, mixture, measured, mean, location, device, lanes, cold, stages, growth)
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", metavar="part", default=["decode", "mixture", "mean"], help=", ".join(parts)
    )
    warnings.filterwarnings("ignore", module="sklearn")
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
    for part in parser.parse_args().parts:
        parts[part]()
