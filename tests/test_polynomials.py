import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.polynomial import hermite_e

from jaxld import polynomials

SHAPES = [(4, 1), (5, 2), (4, 3), (3, 4), (2, 7), (1, 3)]
shapes = pytest.mark.parametrize(("dim", "degree"), SHAPES)

hermite_features = jax.jit(polynomials.hermite_features, static_argnums=1)
to_tensor = jax.jit(polynomials.to_tensor, static_argnums=(1, 2))
to_coefficients = jax.jit(polynomials.to_coefficients)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def symmetric(seed, dim, degree):
    vectors = normal(seed, 5, dim)
    tensor = sum((-1) ** k * functools.reduce(np.multiply.outer, [v] * degree) for k, v in enumerate(vectors))
    return tensor / np.linalg.norm(tensor)


def he(order, t):
    return hermite_e.hermeval(np.asarray(t, float), [0] * order + [1])


def reference_harmonic(tensor, x):
    """Fact 3.21, entry by entry."""
    values = np.zeros(len(x))
    for index in np.ndindex(tensor.shape):
        values += tensor[index] * math.prod(he(index.count(i), x[:, i]) for i in set(index))
    return values / math.sqrt(math.factorial(tensor.ndim))


def quadrature(dim, degree):
    """Nodes and weights that are exact under N(0, I) for a product of two polynomials of this degree."""
    nodes, weights = hermite_e.hermegauss(degree + 1)
    grid = np.array(list(itertools.product(range(degree + 1), repeat=dim)))
    return nodes[grid].astype(np.float32), (weights / weights.sum())[grid].prod(axis=1)


@pytest.mark.parametrize("degree", [0, 1, 12])
def test_hermite_matches_numpy(degree):
    t = 2 * normal(0, 3, 5)
    expected = np.stack([he(k, t) / math.sqrt(math.factorial(k)) for k in range(degree + 1)], axis=-1)
    np.testing.assert_allclose(jax.jit(polynomials.hermite, static_argnums=1)(t, degree), expected, 1e-4, 1e-4)


@shapes
def test_features_are_hermite_products_in_the_documented_order(dim, degree):
    x = normal(0, 7, dim)
    expected = [
        math.prod(he(index.count(i), x[:, i]) / math.sqrt(math.factorial(index.count(i))) for i in set(index))
        for index in itertools.combinations_with_replacement(range(dim), degree)
    ]
    assert polynomials.basis_size(dim, degree) == len(expected)
    np.testing.assert_allclose(hermite_features(x, degree), np.transpose(expected), 1e-4, 1e-5)


@pytest.mark.parametrize(("dim", "degree"), [(4, 2), (3, 4)])
def test_features_are_centred_and_orthonormal(dim, degree):
    nodes, weights = quadrature(dim, degree)
    features = np.asarray(hermite_features(nodes, degree))
    np.testing.assert_allclose(weights @ features, 0, atol=1e-5)
    np.testing.assert_allclose(features.T * weights @ features, np.eye(features.shape[1]), atol=1e-5)


@shapes
def test_to_tensor_is_a_symmetric_isometry_with_to_coefficients_as_inverse_and_adjoint(dim, degree):
    coefficients = normal(0, polynomials.basis_size(dim, degree))
    tensor, other = np.asarray(to_tensor(coefficients, dim, degree)), normal(1, *[dim] * degree)
    assert tensor.shape == (dim,) * degree
    for axis in range(1, degree):
        np.testing.assert_array_equal(tensor, tensor.swapaxes(0, axis))
    assert np.linalg.norm(tensor) == pytest.approx(np.linalg.norm(coefficients), rel=1e-5)
    np.testing.assert_allclose(to_coefficients(tensor), coefficients, 1e-5)
    assert np.vdot(tensor, other) == pytest.approx(np.vdot(coefficients, to_coefficients(other)), abs=1e-4)


@pytest.mark.parametrize("degree", [1, 2, 4])
def test_multilinear_and_homogeneous_match_einsum(degree):
    tensor, xs = normal(0, *[3] * degree), normal(1, degree, 6, 3)
    formula = ",".join(["abcd"[:degree], *(f"r{axis}" for axis in "abcd"[:degree])]) + "->r"
    np.testing.assert_allclose(jax.jit(polynomials.multilinear)(tensor, *xs), np.einsum(formula, tensor, *xs), 1e-4)
    expected = np.einsum(formula, tensor, *[xs[0]] * degree)
    np.testing.assert_allclose(jax.jit(polynomials.homogeneous)(tensor, xs[0]), expected, 1e-4)


@shapes
def test_harmonic_matches_its_definition_and_the_features_for_any_tensor(dim, degree):
    tensor, x = normal(0, *[dim] * degree), normal(1, 7, dim)
    expected = reference_harmonic(tensor, x)
    np.testing.assert_allclose(jax.jit(polynomials.harmonic)(tensor, x), expected, 1e-4, 1e-4)
    np.testing.assert_allclose(np.dot(hermite_features(x, degree), to_coefficients(tensor)), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("degree", [2, 3])
def test_transposed_harmonic_sums_the_features(degree):
    tensor, x, weights = symmetric(0, 4, degree), normal(1, 7, 4), normal(2, 7)
    transpose = jax.jit(jax.linear_transpose(lambda a: polynomials.harmonic(a, x), tensor))
    expected = to_tensor(np.dot(weights, hermite_features(x, degree)), 4, degree)
    np.testing.assert_allclose(transpose(weights)[0], expected, 1e-4, 1e-5)


@shapes
def test_harmonic_moments_match_quadrature(dim, degree):
    tensor, mean = symmetric(0, dim, degree), normal(1, dim)
    nodes, weights = quadrature(dim, degree)
    values = reference_harmonic(tensor, nodes + mean)
    moments = jax.jit(polynomials.harmonic_moments)(tensor, mean)
    np.testing.assert_allclose(moments, [weights @ values, weights @ values**2], 1e-4, 1e-5)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32, jnp.float64])
def test_dtype_follows_the_input(dtype):
    def everything(tensor, x):
        return (
            polynomials.hermite_features(x, 3),
            polynomials.to_tensor(polynomials.to_coefficients(tensor), 2, 3),
            polynomials.harmonic(tensor, x),
            polynomials.harmonic_moments(tensor, x[0]),
        )

    with jax.enable_x64():
        results = jax.eval_shape(everything, np.ones((2, 2, 2), dtype), np.ones((5, 2), dtype))
    assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(dtype)}


def test_harmonic_pins_precision_and_keeps_intermediates_small():
    rows, dim = 100, 5
    gradient = jax.grad(lambda tensor, x: jnp.sum(polynomials.harmonic(tensor, x) ** 2))
    equations = jax.make_jaxpr(gradient)(symmetric(0, dim, 3), normal(1, rows, dim)).eqns
    products = [equation for equation in equations if equation.primitive.name == "dot_general"]
    assert {product.params["precision"] for product in products} == {(jax.lax.Precision.HIGHEST,) * 2}
    assert max(out.aval.size for equation in equations for out in equation.outvars) == rows * dim**2


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("degree", lambda: polynomials.hermite_features(np.ones((2, 3)), 0)),
        ("coefficients", lambda: polynomials.to_tensor(np.ones(5), 3, 2)),
        ("tensor", lambda: polynomials.to_coefficients(np.ones((2, 3)))),
        ("xs", lambda: polynomials.multilinear(np.ones((3, 3)), np.ones((2, 3)))),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ValueError, match=f"^{name} must"):
        call()
