"""Where the filter starts. Medians and trimming are drawn to dense rows, so a dense minority is found first."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from jaxld._core.linalg import divide, dot, root, squared_norm
from jaxld._core.noise import choose
from jaxld._core.stats import sort_rows, squares_from

PILOT = 512  # rows; a quarter of them fix a centre to within a tenth of its group's radius
PROBES = 31  # all miss a group of a quarter of the rows once in 7,000 times
VOTERS = 255  # for the median; a minority of 40% of the rows wins it once in 1,500 times
EM_STEPS = 20
TIGHTER = 0.7  # a ratio of variances; the halves of one group are alike
SLACK = 0.05  # two deviations of a share in the pilot
REACH = 3.5  # deviations of a group's own distances from its centre


def first_guess(
    x: Float[Array, "rows dim"], weight: Float[Array, " rows"], eps: ArrayLike, key: PRNGKeyArray
) -> tuple[Float[Array, " dim"], Bool[Array, " rows"]]:
    """A rough centre, and the rows that must not set the centre or the scale: the densest group, if it is a minority.

    That group is a ball about the densest quarter of the rows, grown until it holds its own tail. If the ball has
    swallowed a wider group beside it, two spheres are fitted to tell them apart.
    """
    pilot = x[choose(weight, PILOT, key, 1)]
    squares = jax.lax.map(lambda probe: squared_norm(pilot - probe), pilot[:PROBES])
    quarter = -jax.lax.top_k(-squares, PILOT // 4)[0][:, -1]
    densest = jnp.argmin(quarter)

    def grow(ball: tuple[Array, ...]) -> tuple[Array, ...]:
        offsets = pilot - ball[0]
        inside = (squared_norm(offsets) <= ball[1] ** 2).astype(x.dtype)
        shares = divide(inside, inside.sum())
        shift = dot(shares, offsets)
        distance = root(squared_norm(offsets - shift))
        typical = dot(shares, distance)
        return ball[0] + shift, typical + REACH * root(dot(shares, (distance - typical) ** 2)), inside.sum(), ball[2]

    start = pilot[densest], 1.001 * root(quarter[densest]), jnp.ones(()), jnp.zeros(())  # then its last two counts
    centre, radius, *_ = jax.lax.while_loop(lambda ball: ball[2] > ball[3], grow, start)
    inside, total = squares_from(x, centre) <= radius**2, weight.sum()
    near = squared_norm(pilot - centre) <= radius**2
    posterior, tighter = _tighter_sphere(pilot, near, squares[densest] <= quarter[densest], x)
    rest = jnp.sum((1 - posterior) * weight, where=inside)  # must be heavy enough to be the inliers
    core = inside & (posterior > 0.5) & tighter & (rest > jnp.maximum(total / 2, 1 - eps - SLACK))
    suspect = jnp.where(jnp.sum(weight, where=inside) < total / 2, inside, core)
    return sort_rows(x[choose(jnp.where(suspect, 0, weight), VOTERS, key)].T)[:, VOTERS // 2], suspect


def _tighter_sphere(
    pilot: Float[Array, "pilot dim"], used: Bool[Array, " pilot"], start: Bool[Array, " pilot"], x: Array
) -> tuple[Float[Array, " rows"], Bool[Array, ""]]:
    """EM for two spheres: each row's posterior for the one begun on `start`, and whether that is plainly tighter."""
    dim, pivot = x.shape[1], pilot[jnp.argmax(start)]
    pilot = jnp.where(used[:, None], pilot - pivot, 0)

    def fit(first: Array) -> tuple[Array, Array, Array]:
        owned = jnp.where(used, jnp.stack([first, 1 - first]), 0)
        shares = divide(owned, owned.sum(1, keepdims=True))
        centres = dot(shares, pilot)
        return owned.sum(1), centres, jnp.sum(shares * squared_norm(pilot - centres[:, None]), axis=1) / dim + 1e-24

    def posterior(spheres: tuple[Array, Array, Array], squares: Array) -> Array:
        mass, _, variance = spheres
        logs = (jnp.log(mass) - dim / 2 * jnp.log(variance))[:, None] - squares / (2 * variance[:, None])
        return jax.nn.sigmoid(logs[0] - logs[1])

    def step(_: Array, spheres: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        return fit(posterior(spheres, squared_norm(pilot - spheres[1][:, None])))

    spheres = jax.lax.fori_loop(0, EM_STEPS, step, fit(start.astype(x.dtype)))
    squares = jax.lax.map(lambda centre: squares_from(x, pivot + centre), spheres[1])
    return posterior(spheres, squares), spheres[2][0] < TIGHTER * spheres[2][1]
