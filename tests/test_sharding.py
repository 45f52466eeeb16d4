"""Rows spread over several devices and processes."""

import json
import socket

import numpy as np
from common import output_of, start_python

FIT = """
import json, re, sys, jax, numpy as np, jaxld
from jaxld import datasets

def fit(x, size=None):
    key = jax.random.key(0)
    listed = jaxld.list_decode(x, 0.25, sigma=1.0, size=size, key=key)
    mixture = jaxld.learn_mixture(x, 0.25, size=size, key=key)
    return listed.means[:2], mixture.means[:2], jaxld.robust_mean(x, 0.4, key=key).mean

def report(results):
    print(json.dumps(np.vstack(results).tolist()))

def rows():
    data = datasets.spherical_mixture(jax.random.key(0), 20_000, 6, 2, 10, weights=[2, 1], junk=0.05)
    return data.x, [data.x[data.labels == j].mean(0) for j in (0, 1, 0, 1, 0)]
"""


def test_sharded_rows_stay_sharded():
    code = """
x, expected = rows()
report(expected)
explicit = jax.make_mesh((4,), ("rows",))
for mesh in (jax.sharding.Mesh(jax.devices(), ("rows",)), explicit):
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows")))
    report(fit(sharded))
with jax.set_mesh(explicit):
    text = jax.jit(lambda x: fit(x, 4)).lower(sharded).compile().as_text()
# The compiled text shows each device's own shapes, so a matrix with every row in it would have been gathered.
print(json.dumps([text.count("f32[5000,6]"), re.findall(r"\\[(?:20000,6|6,20000|4,5000,6)\\]", text)]))
"""
    lines = output_of(start_python(FIT + code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")).splitlines()
    expected, automatic, explicit, (local, gathered) = map(json.loads, lines)
    np.testing.assert_allclose([automatic, explicit], [expected] * 2, atol=0.03)
    assert local > 0 and not gathered


def test_two_processes_give_the_single_process_answer():
    code = """
local = {"coordinator_bind_address": sys.argv[1], "cluster_detection_method": "deactivate"}
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), **local)
x = np.split(rows()[0], 2)[jax.process_index()]
mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
report(fit(jax.make_array_from_process_local_data(jax.NamedSharding(mesh, jax.P("rows")), x)))
"""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    processes = [start_python(FIT + code, address, rank, JAX_PLATFORMS="cpu") for rank in range(2)]
    try:
        answers = [json.loads(output_of(process).splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()
    alone = json.loads(output_of(start_python(FIT + "report(fit(rows()[0]))", JAX_PLATFORMS="cpu")))
    np.testing.assert_allclose(answers, [alone] * 2, atol=5e-3)
