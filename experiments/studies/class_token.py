"""Where should the class token join, and do talking heads help?"""

import cait_jax as cait
from experiments.studies.scales import Study, main


def run(study: Study) -> None:
    depth = study.pick(small=6, paper=12)
    config = study.config(
        "cait_s12", {"model.depth": depth, "train.epochs": study.pick(small=2, paper=300)}
    )
    inserted = {"first": 0, "midway": depth // 2, "late": depth - 1}
    designs = {
        **{
            f"inserted {when}": {"model.class_token": "insert", "model.class_token_layer": layer}
            for when, layer in inserted.items()
        },
        "average pooling": {"model.class_token": "average"},
        **{f"class attention × {n}": {"model.class_attention_depth": n} for n in (1, 2, 3)},
    }
    grid = {"design": designs, "model.talking_heads": [False, True]}
    table = cait.sweep(config, grid, workdir=study.workdir)
    study.save(table)
    cait.plot_sweep(table, "design", "model.talking_heads", study.path(".png"))


if __name__ == "__main__":
    main(run, __file__)
