"""What each command does."""

import argparse

import cait_jax as cait
from cait_jax.cli import startup


def train(arguments: argparse.Namespace) -> None:
    config = cait.get_config(arguments.config, arguments.overrides)
    if arguments.dry_run is not None:
        from cait_jax.training.dry_run import dry_run

        startup.simulate_devices(arguments.dry_run)
        print(dry_run(config, int(arguments.device_gib * 2**30)))
        return
    startup.join_hosts(
        arguments.coordinator_address,
        arguments.num_processes,
        arguments.process_id,
        arguments.startup_timeout,
    )
    cait.train(config, arguments.workdir or f"runs/{config.name}")


def evaluate(arguments: argparse.Namespace) -> None:
    from cait_jax.evaluation import format_scores

    scores = cait.evaluate(
        arguments.model,
        arguments.data,
        split=arguments.split,
        data_dir=arguments.data_dir,
        batch_size=arguments.batch_size,
        per_class=arguments.per_class,
        exif=arguments.exif,
        precision=arguments.precision,
    )
    for name, accuracy in scores.get("per_class", {}).items():
        print(f"{accuracy:7.2%}  {name}")
    print(format_scores(scores))


def predict(arguments: argparse.Namespace) -> None:
    from cait_jax.cli.predict import predict_files

    predict_files(arguments)


def export(arguments: argparse.Namespace) -> None:
    model = cait.load(arguments.model, precision=arguments.precision)
    (model.export_timm if arguments.format == "timm" else model.export_stablehlo)(arguments.output)
    print(f"Wrote {arguments.output}.")


def check_attention(_: argparse.Namespace) -> int:
    from cait_jax.ops.check import check_backends

    return 0 if check_backends() else 1
