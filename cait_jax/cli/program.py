"""Flags in, exit status out."""

import argparse
import os
import signal
from collections.abc import Callable, Sequence

import jax

from cait_jax.cli import commands, startup
from cait_jax.errors import CaitError
from cait_jax.ops.precision import PRECISIONS

_MODEL = "a workdir, a saved model, a timm folder, a .safetensors or .pth file, or a Hub name"


def run_command(argv: Sequence[str]) -> int:
    arguments = _parse(list(argv))
    return run_program(lambda: arguments.command(arguments))


def run_program(program: Callable[[], int | None]) -> int:
    """Sets the process up, and turns what a user can put right into a message and a status."""
    startup.configure_process()
    try:
        return program() or 0
    except CaitError as error:
        return startup.leave(f"Error: {error}", 1)
    except KeyboardInterrupt as stop:
        # As a shell would report the signal, so that a relaunch loop can tell it from the end.
        status = 128 + getattr(stop, "signal_number", signal.SIGINT)
        return startup.leave(str(stop) or "Interrupted.", status)
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).partition("\n")[0]
        if "RESOURCE_EXHAUSTED" in reason:
            remedy = "Lower train.microbatch_size, set model.remat=True, or raise mesh.fsdp."
            return startup.leave(f"Error: the device is out of memory ({reason}). {remedy}", 1)
        if not jax.distributed.is_initialized():
            raise
        message = f"Error: another host seems to have gone ({reason}). Run the same command again."
        return startup.leave(message, os.EX_TEMPFAIL)
    except BrokenPipeError:  # As in `predict ... | head`.
        return 128 + signal.SIGPIPE


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="cait", description="CaiT in JAX. With no command, it trains.", allow_abbrev=False
    )
    add = parser.add_subparsers(required=True, metavar="COMMAND").add_parser

    def command(
        name: str, function: object, summary: str, *, model: bool
    ) -> argparse.ArgumentParser:
        sub = add(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(command=function)
        if model:
            sub.add_argument("--model", required=True, help=_MODEL)
            default = "float32" if name == "export" else None
            sub.add_argument("--precision", choices=PRECISIONS, default=default)
        return sub

    sub = command("train", commands.train, "Train, or resume: cait --config=NAME", model=False)
    sub.epilog = "Change any setting with a flag such as --config.train.batch_size=256."
    sub.add_argument("--config", required=True, help="a config file, or a shipped config's name")
    sub.add_argument("--workdir", help="a folder or gs:// path (default: runs/<config name>)")
    sub.add_argument("--dry_run", type=int, metavar="DEVICES", help="only compile, and report cost")
    sub.add_argument("--device_gib", type=float, default=15, help="each device's, for --dry_run")
    sub.add_argument("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
    sub.add_argument("--num_processes", type=int)
    sub.add_argument("--process_id", type=int)
    sub.add_argument(
        "--startup_timeout",
        type=int,
        default=startup.STARTUP_SECONDS,
        help="seconds to wait for hosts",
    )

    sub = command("eval", commands.evaluate, "Score a model on labelled images.", model=True)
    sub.add_argument("--data", help="sample, tfds:<name> or a folder (default: a workdir's own)")
    sub.add_argument("--split", help="default: the validation or test split")
    sub.add_argument("--data_dir", help="where TFDS keeps its datasets")
    sub.add_argument("--batch_size", type=int)
    sub.add_argument("--per_class", action="store_true", help="also list each class's accuracy")
    sub.add_argument("--exif", action=argparse.BooleanOptionalAction, help="turn photos upright")

    sub = command("predict", commands.predict, "Name what is in images.", model=True)
    sub.add_argument("paths", nargs="+", metavar="FILE_OR_FOLDER")
    sub.add_argument("--top_k", type=int, default=5)
    sub.add_argument("--output", metavar="FILE.csv", help="write the predictions here as well")
    sub.add_argument("--attention", metavar="DIR", help="draw each image's attention into DIR")

    sub = command("export", commands.export, "Write a model for other programs.", model=True)
    sub.add_argument("--format", required=True, choices=("timm", "stablehlo"))
    sub.add_argument("--output", required=True, metavar="PATH")

    summary = "Check and time each attention back end on this device."
    command("check-attention", commands.check_attention, summary, model=False)

    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help"):
        argv.insert(0, "train")
    overrides = take_overrides(argv) if argv[:1] == ["train"] else {}
    return parser.parse_args(argv or ["--help"], argparse.Namespace(overrides=overrides))


def take_overrides(argv: list[str]) -> dict[str, str]:
    """Removes each `--config.a.b=value`, `--config.a.b value` and bare `--config.a.b`."""
    overrides, index = {}, 0
    while index < len(argv):
        if not argv[index].startswith("--config."):
            index += 1
            continue
        setting, equals, value = argv.pop(index).removeprefix("--config.").partition("=")
        if not equals:
            has_value = index < len(argv) and not argv[index].startswith("--")
            value = argv.pop(index) if has_value else "True"
        overrides[setting] = value
    return overrides
