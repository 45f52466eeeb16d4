"""Nearly all of the tests' time goes to compiling, so they share their programs and optimise them less."""

import gc
import os
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest

XLA_FLAGS = "--xla_cpu_parallel_codegen_split_count=1"  # the workers keep the cores busy already
XLA_FLAGS += " --xla_backend_optimization_level=1 --xla_llvm_disable_expensive_passes=true"
XLA_FLAGS += " --xla_backend_extra_options=xla_cpu_disable_loop_unrolling=true"
if jax.__version_info__ < (0, 11):
    XLA_FLAGS += " --xla_cpu_use_fusion_emitters=false"

# Set in the environment, which the workers, the notebooks and other subprocesses inherit.
for name, value in {
    "JAX_COMPILATION_CACHE_DIR": str(Path(__file__).parents[1] / ".pytest_cache" / "jax"),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05",
    "XLA_FLAGS": XLA_FLAGS,
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # they share one GPU
    "OPENBLAS_NUM_THREADS": "1",  # or each would spin on every core
    "OMP_NUM_THREADS": "1",
}.items():
    os.environ.setdefault(name, value)
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
jax.config.update("jax_numpy_dtype_promotion", "strict")
gc.set_threshold(200_000, 50, 100)  # tracing makes millions of objects, which the collector would keep walking
matplotlib.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def as_on_an_accelerator(monkeypatch):
    """With that side of every fork, and none of the programs that were traced for the CPU."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arguments, cpu, default: default(*arguments))
    jax.clear_caches()
    yield
    jax.clear_caches()
