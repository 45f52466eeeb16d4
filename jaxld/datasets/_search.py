"""The search for the hardest instance of a family."""

from collections.abc import Callable


def largest_valid(is_valid: Callable[[float], bool], upper: float) -> float:
    """The point in [0, upper] at which `is_valid` turns false, by bisection, approached from the valid side."""
    lower = 0.0
    while upper - lower > 1e-12 * upper:
        middle = (lower + upper) / 2
        lower, upper = (middle, upper) if is_valid(middle) else (lower, middle)
    return lower
