"""The edge where configs are ConfigDicts: making, finding, overriding and freezing them."""

import copy
import dataclasses
import os
import runpy
import traceback
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict, config_dict

from cait_jax.errors import CaitError, require_choice
from cait_jax.model.config import VARIANTS, ModelConfig
from cait_jax.training.config import Config

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the shipped configs inside the package; a checkout has them beside it.
_SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_SET_ELSEWHERE = ("model.num_classes", "model.precision", "model.distillation_token")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class _Setting(typing.NamedTuple):
    kind: type
    optional: bool
    default: Any


def _settings(section: type, prefix: str = "") -> Iterator[tuple[str, _Setting]]:
    hints = typing.get_type_hints(section) | ({"model": ModelConfig} if section is Config else {})
    for field in dataclasses.fields(section):
        hint, path = hints[field.name], prefix + field.name
        if not field.init:
            continue
        if isinstance(hint, type) and dataclasses.is_dataclass(hint):
            yield from _settings(hint, f"{path}.")
        elif path not in _SET_ELSEWHERE:
            kind, *others = typing.get_args(hint) or (hint,)
            yield path, _Setting(kind, bool(others) or section is ModelConfig, field.default)


_SETTINGS = dict(_settings(Config))


def default_config(variant: str | None = "cait_s24") -> ConfigDict:
    """The paper's recipe for a variant. With None, `init_from` gives the architecture."""
    if variant is not None:
        require_choice("model", variant, VARIANTS)
    config = ConfigDict()
    for path, setting in _SETTINGS.items():
        section, _, name = path.rpartition(".")
        value = setting.default
        if section == "model":
            value = getattr(VARIANTS[variant], name) if variant else None
        value = config_dict.placeholder(setting.kind) if value is None else setting.kind(value)
        _set(config, path, value)
    return config


def imagenet_config(variant: str | None) -> ConfigDict:
    config = default_config(variant)
    config.data.source = "tfds:imagenet2012"
    config.data.exif = False  # As for the published scores.
    return config


def get_config(name: str | os.PathLike[str], overrides: Mapping[str, Any] = {}) -> ConfigDict:
    """A shipped config by name, or the file at a path, with `overrides` such as `model.depth`."""
    path = Path(name)
    if not path.is_file():
        shipped = sorted(file.stem for file in _SHIPPED.glob("*.py"))
        # `configs/cait_s24.py` names the shipped file outside a checkout too.
        require_choice("config", str(name).removeprefix("configs/").removesuffix(".py"), shipped)
        path = _SHIPPED / f"{path.stem}.py"
    config = _run_file(path)
    config.name = path.stem
    return overridden(config, overrides)


def overridden(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """A changed copy."""
    config = copy.deepcopy(config).unlock()
    for setting, value in overrides.items():
        _require_known(setting)
        _set(config, setting, _convert(setting, value))
    return config.lock()


def freeze(config: ConfigDict) -> Config:
    """Checks every setting, and gives the frozen form that the rest of the package takes."""
    if not isinstance(config, ConfigDict):
        raise CaitError(f"Expected a config from cait.get_config(...), not {config!r}.")
    sections: dict[str, dict[str, Any]] = {"": {}}
    for path, value in flatten_settings(config.to_dict()).items():
        _require_known(path)
        section, _, name = path.rpartition(".")
        if value is not None or section != "model":
            sections.setdefault(section, {})[name] = _convert(path, value)
    top, classes = sections.pop(""), typing.get_type_hints(Config)
    return Config(**top, **{name: classes[name](**values) for name, values in sections.items()})


def changed_settings(config: Config) -> list[tuple[str, Any]]:
    """Those that differ from their defaults, so a setting added later leaves the list as it is."""
    settings = flatten_settings(dataclasses.asdict(config))
    return sorted(item for item in settings.items() if item[1] != _SETTINGS[item[0]].default)


def flatten_settings(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        is_section = isinstance(value, Mapping)
        flat |= flatten_settings(value, f"{prefix}{key}.") if is_section else {prefix + key: value}
    return flat


def _set(config: ConfigDict, path: str, value: Any) -> None:
    section, _, name = path.rpartition(".")
    if section and section not in config:
        config[section] = ConfigDict()
    (config[section] if section else config)[name] = value


def _require_known(path: str) -> None:
    if path not in _SETTINGS:
        section = path.rpartition(".")[0]
        siblings = [other for other in _SETTINGS if other.rpartition(".")[0] == section]
        require_choice("setting", path, siblings or _SETTINGS)


def _convert(path: str, value: Any) -> Any:
    """The value in its setting's type. Text is read as it would be typed on a command line."""
    kind, optional, _ = _SETTINGS[path]
    if optional and (value is None or value == "None"):
        return None
    try:
        if kind is bool:
            return _BOOLEANS[str(value).lower()]
        return os.fspath(value) if kind is str else kind(str(value))
    except (KeyError, TypeError, ValueError):
        wanted = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}
        raise CaitError(f"{path} is {value!r}; it must be {wanted[kind]}.") from None


def _run_file(path: Path) -> ConfigDict:
    try:
        config = runpy.run_path(str(path))["get_config"]()
    except CaitError:
        raise
    except Exception as error:  # The file is the user's own program.
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise CaitError(
            f"{where}: {type(error).__name__}: {error}. "
            "A config is a Python file whose get_config() returns a ConfigDict."
        ) from error
    if not isinstance(config, ConfigDict):
        raise CaitError(f"get_config() in {path} returned {config!r}. Return the ConfigDict.")
    return config
