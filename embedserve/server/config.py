"""The settings of `serve`: a flag beats the environment, which beats the file."""

import os
import tomllib
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from embedserve.core.errors import InvalidArgument
from embedserve.core.limits import MAX_SHARDS
from embedserve.wire.transport import DEFAULT_ADDRESS, Address

_PREFIX = "EMBEDSERVE_"


def _no_flag(value: object) -> object:
    if isinstance(value, bool):  # it would pass for 0 or 1
        raise ValueError(f"expected a number; got {str(value).lower()}")
    return value


def _folder(value: object) -> object:
    if value == "":  # it would pass for the working directory
        raise ValueError("expected a folder; got nothing")
    # No shell has expanded a "~" that comes from a file.
    return os.path.expanduser(value) if isinstance(value, str | Path) else value  # noqa: PTH111


HostPort = Annotated[Address, BeforeValidator(Address.parse)]
Integer = Annotated[int, BeforeValidator(_no_flag)]
Folder = Annotated[Path, BeforeValidator(_folder)]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    listen: HostPort = Address.parse(DEFAULT_ADDRESS)
    metrics_listen: HostPort = Address("127.0.0.1", 9464)
    shards: Annotated[Integer, Field(ge=1, le=MAX_SHARDS)] | None = None
    first_shard_port: Annotated[Integer, Field(ge=1, le=65_535 - MAX_SHARDS)] | None = None
    device: Literal["auto", "cpu", "npu"] = "auto"
    deterministic: bool = False
    ray_address: Annotated[str, Field(min_length=1)] | None = None
    data_dir: Folder = Path("embedserve-data")
    in_memory: bool = False
    fsync: Literal["interval", "always"] = "interval"


def load_config(
    flags: Mapping[str, Any], file: Path | None = None, environment: Mapping[str, str] = os.environ
) -> Config:
    """`flags` that are None are not given. Variables that name no setting are left alone."""
    variables = {key: environment.get(_variable(key)) or None for key in Config.model_fields}
    layers: list[tuple[Mapping[str, Any], Callable[[str], str]]] = [
        (_read_file(file) if file else {}, lambda key: f"{file}: {key}"),
        (variables, _variable),
        (flags, lambda key: "--" + key.replace("_", "-")),
    ]
    settings: dict[str, Any] = {}
    for layer, spell in layers:
        given = {key: value for key, value in layer.items() if value is not None}
        try:
            checked = Config(**given)
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            key = str(problem["loc"][0])
            raise InvalidArgument(f"{spell(key)}: {_explain(key, problem)}") from None
        if "data_dir" in given:
            if checked.in_memory:
                raise InvalidArgument(f"give {spell('data_dir')} or {spell('in_memory')}, not both")
            settings["in_memory"] = False
        settings |= {key: getattr(checked, key) for key in given}
    return Config(**settings)


def without_settings(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """An environment in which `serve` goes by its flags alone."""
    settings = {_variable(key) for key in (*Config.model_fields, "config")}
    return {name: value for name, value in environment.items() if name not in settings}


def _variable(key: str) -> str:
    return _PREFIX + key.upper()


def _read_file(file: Path) -> dict[str, Any]:
    try:
        # Editors on Windows put a byte order mark in front.
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InvalidArgument(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"{file} is not UTF-8 text, as TOML must be") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgument(f"{file} is not TOML: {error}") from None
    for key, value in settings.items():
        if isinstance(value, dict):
            raise InvalidArgument(f"{file}: settings go at the top level, not under [{key}]")
        if "-" in key and key.replace("-", "_") in settings:
            raise InvalidArgument(f"{file}: {key} is also given as {key.replace('-', '_')}")
    return {key.replace("-", "_"): value for key, value in settings.items()}


def _explain(key: str, problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        close = get_close_matches(key.lower(), Config.model_fields, n=1)
        return "there is no such setting" + (f"; did you mean {close[0]}?" if close else "")
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'][0].lower()}{problem['msg'][1:]}; got {problem['input']!r}"
