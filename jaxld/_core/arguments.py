"""Checks of the public functions' options, made before anything is allocated."""

import math
import numbers
from typing import Any

import numpy as np

from jaxld._core.stage import is_traced

SMALLEST_SHARE = 1e-4
LARGEST_SIZE = 100_000  # no list is longer, even at the smallest share


def _number(name: str, value: Any) -> float:
    if is_traced(value):
        raise ValueError(f"{name} sets array shapes, so it cannot be traced: pass a Python number.")
    if np.ndim(value) or np.asarray(value).dtype.kind not in "fiu":
        raise ValueError(f"{name} must be a single number, not {value!r}.")
    return float(value)


def check_share(name: str, value: Any) -> float:
    if not SMALLEST_SHARE <= (share := _number(name, value)) <= 1:
        raise ValueError(f"{name} is a share of the rows, between {SMALLEST_SHARE} and 1, not {value}.")
    return share


def check_eps(value: Any) -> float:
    if not 0 <= (eps := _number("eps", value)) < 0.5:
        raise ValueError(f"eps must be at least 0 and below 0.5, not {value}. For more junk, use list_decode.")
    return eps


def check_fraction(name: str, value: Any) -> float:
    if not 0 <= (fraction := _number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {value}.")
    return fraction


def check_failure_probability(value: Any) -> float:
    if not 1e-30 <= (probability := _number("failure_probability", value)) < 1:
        raise ValueError(f"failure_probability must be at least 1e-30 and below 1, not {value}.")
    return probability


def check_sigma(value: Any) -> Any:
    """A traced sigma cannot be checked here; a bad one shows in the result's status."""
    if value is None or (is_traced(value) and value.ndim == 0):
        return value
    if is_traced(value) or not 0 < (sigma := _number("sigma", value)) < math.inf:
        raise ValueError(f"sigma must be one positive, finite number, or None, not {value}.")
    return sigma


def check_alpha(alpha: float, largest: float = 1) -> None:
    if not 0 < alpha <= largest:
        raise ValueError(f"alpha must be in (0, {largest}], not {alpha}.")


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, not {value}.")


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not (isinstance(count, numbers.Integral) and int(count) >= 1):
            raise ValueError(f"{name} must be a Python integer of at least 1, not {count!r}.")


def optional_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    check_counts(**{name: value})
    return int(value)


def check_size(value: Any) -> int | None:
    if (size := optional_count("size", value)) and size > LARGEST_SIZE:
        raise ValueError(f"size is the length of the list, at most {LARGEST_SIZE:,}, not {size:,}.")
    return size


def require_size_if_traced(size: int | None, arrays: Any) -> None:
    if size is None and is_traced(arrays):
        raise ValueError("Under jit, vmap or scan the list needs a fixed length: pass size=, as for jnp.unique.")
