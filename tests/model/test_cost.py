import pytest

import cait_jax as cait
from cait_jax.model import cost
from cait_jax.training.config_files import freeze
from cait_jax.training.plan import new_model


def model_of(name, image_size=224):
    settings = {"model.image_size": image_size, "precision": "float32"}
    return new_model(freeze(cait.get_config(name, settings)))


@pytest.mark.parametrize("rows", [1, 7, 16, 1024])
@pytest.mark.parametrize("gibibytes", [1, 15, 79])
def test_an_accelerators_microbatch_divides_its_rows_and_fits(rows, gibibytes):
    model, free = model_of("cait_s24"), gibibytes * 2**30
    size = cost.microbatch_size(model, rows, free)
    assert rows % size == 0 and size * cost.activation_bytes(model, training=True) < free


@pytest.mark.parametrize(
    ("name", "image_size", "rows", "size"),
    [
        ("cait_m24", 224, 16, 4),  # Several images, however wide the model.
        ("cait_m24", 224, 7, 7),  # A prime number of them, together.
        ("cait_m48", 448, 7, 1),  # Unless that would take gigabytes.
    ],
)
def test_a_cpus_microbatch(name, image_size, rows, size):
    assert cost.microbatch_size(model_of(name, image_size), rows, None) == size
