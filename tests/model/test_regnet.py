import jax
import numpy as np
import pytest

from cait_jax import CaitError
from cait_jax.model.regnet import RegNetConfig, RegNetY
from cait_jax.weights import timm_regnet
from tests.helpers import FIXTURES, assert_close

CONFIG = RegNetConfig(7, 40, 8, (8, 16, 24, 32), (1, 2, 2, 2), 4, "float32")


def test_matches_timm_and_names_a_missing_tensor():
    recorded = np.load(FIXTURES / "regnet.npz")
    tensors = {k.removeprefix("weights/"): recorded[k] for k in recorded if "/" in k}
    params = timm_regnet.from_timm(CONFIG, tensors, "the fixture")
    logits = jax.jit(RegNetY(CONFIG).apply)({"params": params}, recorded["images"])
    assert_close(logits, recorded["logits"], 1e-4)

    del tensors["s2.b1.conv2.bn.running_var"]
    with pytest.raises(CaitError, match=r"s2\.b1\.conv2\.bn\.running_var is missing"):
        timm_regnet.from_timm(CONFIG, tensors, "the fixture")
