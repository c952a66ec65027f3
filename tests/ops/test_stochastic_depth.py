import jax
import numpy as np
import pytest

from cait_jax import ops


@pytest.mark.parametrize(("rate", "batch"), [(0.05, 64), (0.1, 7), (0.4, 1)])
def test_each_image_and_branch_is_dropped_at_the_rate(rate, batch):
    dropped = ~np.asarray(ops.draw_survivors(jax.random.key(0), rate, batch, 10_000))
    error = (rate * (1 - rate) / 10_000) ** 0.5
    assert np.abs(dropped.mean(axis=1) - rate).max() < 4.5 * error
    assert dropped.all(axis=-1).mean() == pytest.approx(rate**2, abs=2 * error)


@pytest.mark.parametrize("seed", range(6))
def test_skipping_is_masking(seed):
    random = np.random.default_rng(seed)
    rate, batch = random.uniform(0.04, 0.9), int(random.choice([5, 32, 96]))
    survivors = ops.draw_survivors(jax.random.key(seed), rate, batch, 1)
    drop = jax.tree.map(lambda x: x[0, 1], ops.plan_drops(survivors, rate))
    x = random.standard_normal((batch, 2, 3), np.float32)

    assert len(ops.select(x, drop)) == batch - batch // 32 * int(32 * rate)
    y, backward = jax.vjp(lambda x: ops.spread(ops.select(x, drop) ** 2, drop), x)
    scale = np.asarray(survivors)[:, 0, 1, None, None] / (1 - rate)
    np.testing.assert_allclose(y, scale * x**2, rtol=1e-5)
    np.testing.assert_allclose(backward(np.ones_like(x))[0], scale * 2 * x, rtol=1e-5)
