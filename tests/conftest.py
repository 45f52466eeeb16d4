"""Nearly all of the tests' time goes to compiling, so they share their programs and optimise them less."""

import os
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest

# Set in the environment, which the workers, the notebooks and other subprocesses inherit.
for name, value in {
    "JAX_COMPILATION_CACHE_DIR": str(Path(__file__).parents[1] / ".pytest_cache" / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1",
    "XLA_FLAGS": "--xla_cpu_parallel_codegen_split_count=1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # they share one GPU
    "OPENBLAS_NUM_THREADS": "1",  # or each would spin on every core
    "OMP_NUM_THREADS": "1",
}.items():
    os.environ.setdefault(name, value)
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
matplotlib.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def compiled_quickly():
    """For tests that run each program about once. It compiles in half the time, and runs several times slower."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
