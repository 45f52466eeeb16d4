import numpy as np
import pytest
from common import ALPHA, KEY, gaps, mixture

import jaxld
from jaxld import plot

DATA = mixture(junk=0.1)


def test_candidates_are_drawn_with_their_radii_and_true_distances():
    result = jaxld.list_decode(DATA.x, ALPHA, sigma=1.0, key=KEY)
    ax = plot.candidates(result, DATA.x)
    np.testing.assert_allclose([disc.radius for disc in ax.patches], result.radii)
    centres = np.array([disc.center for disc in ax.patches])
    np.testing.assert_allclose(np.linalg.norm(centres - centres[0], axis=1), gaps(result.means[0], result)[0], atol=0.3)
    assert np.ptp(ax.get_xlim()) < 100  # far junk does not set the frame


def test_mixture_draws_junk_apart():
    fit = jaxld.learn_mixture(DATA.x, ALPHA, key=KEY)
    ax = plot.mixture(fit, DATA.x)
    assert len(ax.patches) == 3 and len(ax.collections[0].get_offsets()) == np.sum(fit.predict(DATA.x) < 0)


def test_tree_shows_each_cut():
    result = jaxld.list_decode(DATA.x, ALPHA, sigma=1.0, key=KEY)
    ax = plot.tree(result)
    assert len(ax.texts) == len(result.tree) and len(ax.lines) == np.sum(result.tree.parent >= 0)
    assert any("split" in text.get_text() for text in ax.texts)
    with pytest.raises(ValueError, match="size="):
        plot.tree(jaxld.Candidates(**result.to_dict()))


def test_outlines_follow_the_shapes():
    along, across = np.random.default_rng(0).standard_normal((2, 2000)) * [[5], [1]]
    x = np.c_[along + across, along - across] / 2**0.5
    (outline,) = plot.mixture(jaxld.learn_mixture(x, ALPHA, key=KEY), x).patches
    np.testing.assert_allclose([outline.width, outline.height, outline.angle % 180], [20, 4, 45], rtol=0.06)
