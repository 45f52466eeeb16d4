"""Random keys. The radii need jaxld's draws to be independent of the rows, which callers often make from one key."""

import enum

import jax
from jaxtyping import PRNGKeyArray

JAXLD = 0x6A61786C  # any number that a caller will not fold in, nor reach with `split`


class Draw(enum.IntEnum):
    """The draws from `jax.random`. Each folds its own number into jaxld's key, so that they are independent."""

    SAMPLE = 0
    BATCH = 1
    SPREADS = 2
    DENSITY = 3
    SPECTRA = 4
    LEARNER = 5
    CELLS = 6
    PROBES = 7  # and on, for each batch of them


def own_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """A key that is none of `split(key)`. Every entry point starts with this."""
    return jax.random.fold_in(key, JAXLD)
