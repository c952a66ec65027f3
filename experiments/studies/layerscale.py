"""Is LayerScale anything more than a small start and a changed learning rate?"""

import pandas as pd

import cait_jax as cait
from experiments.studies.scales import Study, main

START = "model.layerscale_init"


def run(study: Study) -> None:
    config = study.config("cait_s24")
    with_gamma = {"γ learned": {}, "γ frozen": {"train.gamma_rate": 0.0}}
    # No γ: each branch's last matrix starts that much smaller, and learns at a changed rate.
    substitutes = {
        f"no γ, rate × {rate:g}": {"model.residual": "small_init", "train.last_layer_rate": rate}
        for rate in (1, 0.1, 0.01)
    }
    grids = (
        {START: [0, 1e-6, 1e-5, 0.1, 1], "arm": with_gamma},
        {START: [1e-5], "arm": substitutes},
    )
    table = pd.concat(cait.sweep(config, grid, workdir=study.workdir) for grid in grids)
    study.save(table)
    cait.plot_sweep(table, START, "arm", study.path(".png"), floor=0.75)


if __name__ == "__main__":
    main(run, __file__)
