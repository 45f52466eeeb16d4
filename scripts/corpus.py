"""`learn_mixture` beside other clusterers on a folder of labelled tables: `python scripts/corpus.py FOLDER`.

A table is a `.npz` file with the arrays `x` and `labels`, or a `.csv` file whose last column is the label. A negative
label marks a row that is fitted but not scored. The score is the adjusted Rand index, on up to 4,096 rows.
"""

import argparse
import warnings
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.impute import SimpleImputer
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import jaxld

MOST_ROWS = 4096
LEAST_CLASS = 0.03  # of the rows; no method is asked to find a smaller class
METHODS = "jaxld", "HDBSCAN", "jaxld, told the count", "KMeans, told the count", "GaussianMixture, told the count"


def read(path: Path) -> tuple[np.ndarray, np.ndarray]:
    if path.suffix == ".npz":
        data = np.load(path)
        return data["x"], data["labels"]
    table = pd.read_csv(path)
    labels = table.iloc[:, -1]
    return table.iloc[:, :-1].to_numpy(float), labels.to_numpy() if labels.dtype.kind == "i" else labels.factorize()[0]


def scores(x: np.ndarray, labels: np.ndarray, seed: int, with_junk: bool) -> list[float]:
    """jaxld gets the columns as they are. The others get them standardised, with medians for missing values."""
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    chosen = rng.permutation(len(x))[:MOST_ROWS]
    x, labels = np.float32(x[chosen]), labels[chosen].astype(int)
    if with_junk:  # a fifth of the rows become uniform over twice the range
        low, high, count = np.nanmin(x, axis=0), np.nanmax(x, axis=0), len(x) // 5
        x[:count], labels[:count] = low + (high - low) * rng.uniform(-0.5, 1.5, x[:count].shape), -1
    shares = np.bincount(labels[labels >= 0]) / len(x)
    min_weight = float(shares[shares >= min(LEAST_CLASS, shares.max())].min() / 2)
    count = int(np.sum(shares >= min_weight))
    standard = StandardScaler().fit_transform(SimpleImputer(strategy="median").fit_transform(x.astype(float)))
    found = [
        jaxld.learn_mixture(x, min_weight, key=key).predict(x),
        HDBSCAN(max(int(min_weight * len(x)), 2), min_samples=10, copy=True).fit_predict(standard),
        jaxld.learn_mixture(x, min_weight, num_components=count, key=key).predict(x),
        KMeans(count, n_init=10, random_state=seed).fit_predict(standard),
        GaussianMixture(count, random_state=seed).fit_predict(standard),
    ]
    return [adjusted_rand_score(labels[labels >= 0], np.asarray(each)[labels >= 0]) for each in found]


def row(name: str, figures: np.ndarray) -> None:
    print("|", " | ".join([name, *(f"{figure:.2f}" for figure in figures)]), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--draws", type=int, default=1, help="of the rows and the key, for each table")
    parser.add_argument("--junk", action="store_true", help="replace a fifth of the rows by uniform junk")
    options = parser.parse_args()
    paths = sorted(path for path in options.folder.iterdir() if path.suffix in (".npz", ".csv"))
    if not paths:
        parser.error(f"{options.folder} has no .npz or .csv file.")
    warnings.simplefilter("ignore")
    print("| table |", " | ".join(METHODS), "|\n|" + "---|" * (1 + len(METHODS)))
    table = []
    for path in paths:
        table.append(np.mean([scores(*read(path), seed, options.junk) for seed in range(options.draws)], axis=0))
        row(path.stem, table[-1])
    row(f"mean of {len(paths)}", np.mean(table, axis=0))
