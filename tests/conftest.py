import os

import hypothesis
import jax
import matplotlib

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers and subprocesses share one GPU
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
matplotlib.use("agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
hypothesis.settings.load_profile("seeded")
