"""scikit-learn estimators around jaxld's three functions. Needs the `sklearn` extra."""

import numbers
from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClusterMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxld import learn_mixture, list_decode, robust_mean
from jaxld._core.new_rows import in_order


class _Estimator(BaseEstimator):
    random_state: Any
    sigma: float | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _read(self, X: Any, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self)
        if hasattr(X, "todense") and not hasattr(X, "toarray"):  # scikit-learn knows only SciPy's
            raise TypeError("X is sparse: pass X.todense().")
        if np.ma.isMaskedArray(X):  # scikit-learn would drop the mask
            X = np.ma.filled(X.astype(float), np.nan)
        options: dict[str, Any] = {"dtype": [np.float64, np.float32], "ensure_all_finite": False}
        x = np.asarray(validate_data(self, X, reset=reset, **options))
        # scikit-learn checks the columns' labels only if they are strings.
        labels = [str(label) for label in getattr(X, "columns", ())]
        if reset:
            self._columns = tuple(labels)
        return in_order(x, labels or None, getattr(self, "_columns", ()), "X")

    def _run(self, estimator: Callable[..., Any], x: np.ndarray, share: float, sample_weight: Any, **more: Any) -> Any:
        weight = np.ones(len(x)) if sample_weight is None else sample_weight
        weight = np.full(len(x), weight) if isinstance(weight, numbers.Real) else weight
        weight = check_array(weight, ensure_2d=False, ensure_non_negative=True, input_name="sample_weight")
        if weight.shape != (len(x),):
            raise ValueError(f"sample_weight needs one entry for each row, shape ({len(x)},), not {weight.shape}.")
        key = jax.random.key(check_random_state(self.random_state).randint(2**31))
        return estimator(x, share, key=key, sigma=self.sigma, sample_weight=weight, **more)


class RobustMixture(ClusterMixin, _Estimator):
    """`learn_mixture` as a clusterer. Junk is labelled -1.

    Attributes:
        model_: the fitted `Mixture`.
        means_, sigmas_, weights_, outlier_fraction_: its fields, as NumPy values.
        covariances_: its covariance matrices, formed on request.
        labels_: the training rows' components.
    """

    _covariance = "auto"

    def __init__(
        self,
        min_weight: float = 0.05,
        *,
        n_components: int | None = None,
        sigma: float | None = None,
        degree: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.min_weight, self.n_components, self.sigma = min_weight, n_components, sigma
        self.degree, self.random_state = degree, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        x, options = self._read(X, reset=True), {"num_components": self.n_components, "degree": self.degree}
        model = self.model_ = self._run(
            learn_mixture, x, self.min_weight, sample_weight, covariance=self._covariance, **options
        )
        self.means_, self.sigmas_, self.weights_ = map(np.asarray, (model.means, model.sigmas, model.weights))
        self.outlier_fraction_ = float(model.outlier_fraction)
        self.labels_ = np.asarray(model.predict(x), int)
        return self

    @property
    def covariances_(self) -> np.ndarray:
        return np.asarray(self.model_.covariances())

    def predict(self, X: Any) -> np.ndarray:
        x = self._read(X)
        return np.asarray(self.model_.predict(x), int)

    def predict_proba(self, X: Any) -> np.ndarray:
        x = self._read(X)
        return np.asarray(self.model_.responsibilities(x))

    def score_samples(self, X: Any) -> np.ndarray:
        x = self._read(X)
        return np.asarray(self.model_.log_prob(x))

    def score(self, X: Any, y: Any = None) -> float:
        """The median log density, which junk cannot drag as it would the mean."""
        return float(np.median(self.score_samples(X)))


class RobustSphericalMixture(RobustMixture):
    """`RobustMixture` with `covariance="spherical"`: `model_` is a `SphericalMixture`."""

    _covariance = "spherical"


class ListDecodableMean(_Estimator):
    """`list_decode` as an estimator. `predict` gives each row's candidate, or -1.

    Attributes:
        candidates_: the fitted `Candidates`.
        means_, radii_, sigmas_, support_: its fields, as NumPy arrays.
    """

    def __init__(
        self,
        alpha: float = 0.1,
        *,
        sigma: float | None = None,
        degree: int | None = None,
        tails: str = "gaussian",
        random_state: Any = None,
    ) -> None:
        self.alpha, self.sigma, self.degree, self.tails, self.random_state = alpha, sigma, degree, tails, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        x, options = self._read(X, reset=True), {"degree": self.degree, "tails": self.tails}
        found = self.candidates_ = self._run(list_decode, x, self.alpha, sample_weight, **options)
        self.means_, self.radii_, self.support_ = map(np.asarray, (found.means, found.radii, found.support))
        self.sigmas_ = np.asarray(found.sigmas)
        return self

    def predict(self, X: Any) -> np.ndarray:
        x = self._read(X)
        return np.pad(self.candidates_.inliers(x), ((1, 0), (0, 0))).argmax(0) - 1

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, sample_weight).predict(X)


class RobustLocation(OneToOneFeatureMixin, TransformerMixin, _Estimator):
    """`robust_mean` as a transformer that centres the rows.

    Attributes:
        result_: the fitted `RobustMean`.
        location_, sigma_, radius_, status_: its mean, sigma, radius and status.
        covariance_: the covariance of the rows that were kept, formed on request; a sphere if `sigma` was given.
        support_: which training rows entered the mean.
    """

    def __init__(self, eps: float = 0.1, *, sigma: float | None = None, random_state: Any = None) -> None:
        self.eps, self.sigma, self.random_state = eps, sigma, random_state

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        x = self._read(X, reset=True)
        result = self.result_ = self._run(robust_mean, x, self.eps, sample_weight)
        self.location_, self.sigma_, self.radius_ = np.asarray(result.mean), float(result.sigma), float(result.radius)
        self.support_, self.status_ = np.asarray(result.row_weights) > 0, result.status
        return self

    @property
    def covariance_(self) -> np.ndarray:
        return np.asarray(self.result_.covariance())

    def mahalanobis(self, X: Any) -> np.ndarray:
        """Squared Mahalanobis distances, as scikit-learn's covariance estimators give them."""
        x = self._read(X)
        return np.asarray(self.result_.distances(x), float) ** 2

    def transform(self, X: Any) -> np.ndarray:
        return self._read(X) - self.location_
