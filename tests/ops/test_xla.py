import jax
import numpy as np
import pytest

from cait_jax.ops import HeadMixing, reference, xla
from tests.helpers import assert_close


@pytest.mark.parametrize("tokens", [8, 13])
def test_the_form_for_accelerators_keeps_its_padding_out(tokens):
    """A CPU takes the other branch, which the shared suite covers."""
    random = np.random.default_rng(tokens)
    qkv = random.standard_normal((2, tokens, 3, 4, 6), np.float32)
    mixing = HeadMixing(*(random.standard_normal(s, np.float32) for s in [(4, 4), 4] * 2))

    def results(attend):
        y, backward = jax.vjp(attend, qkv, mixing)
        return y, backward(qkv[:, :, 0])

    assert_close(
        *(jax.jit(results, static_argnums=0)(f) for f in (xla._padded, reference.attend)), 1e-4
    )
