"""Does a teacher help a CaiT, and does it need a token of its own? If so, where?"""

import cait_jax as cait
from experiments.studies.scales import Study, main

# As in the paper, the teacher labels mixed images, for which the data has only a mixed label.
SMALL_RECIPE = {"model.depth": 6, "augment.mixup": 0.8, "augment.cutmix": 1.0, "train.epochs": 2}
SMALL_TEACHER = {
    "model.talking_heads": False,
    "train.optimizer": "muon",
    "train.batch_size": 256,
    "train.learning_rate": 6e-3,
    "train.epochs": 12,
}


def run(study: Study) -> None:
    teacher = "timm/regnety_160.deit_in1k"
    if study.scale == "small":  # No convolutional network is published for this data.
        teacher = str(study.workdir / "teacher")
        print(
            "The teacher:",
            cait.train(study.config("cait_s24", SMALL_RECIPE | SMALL_TEACHER), teacher),
        )

    config = study.config("cait_s24", study.pick(small=SMALL_RECIPE, paper={}))
    tokens = {"no token": "none", "early token": "early", "late token": "late"}
    arms = {"no teacher": {}} | {
        name: {"distill.teacher": teacher, "distill.token": token} for name, token in tokens.items()
    }
    seeds = study.pick(small=4, paper=3)
    table = cait.sweep(config, {"distillation": arms}, seeds=seeds, workdir=study.workdir)
    study.save(table)
    cait.plot_sweep(table, "distillation", path=study.path(".png"))


if __name__ == "__main__":
    main(run, __file__)
