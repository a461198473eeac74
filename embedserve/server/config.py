"""The settings of `serve`: a flag beats the environment, which beats the file."""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    TypeAdapter,
    ValidationError,
)

from embedserve.core.errors import InvalidArgument
from embedserve.core.limits import MAX_SHARDS, MIB, Limits
from embedserve.wire.addresses import DEFAULT_ADDRESS, Address

_PREFIX = "EMBEDSERVE_"


def _no_flag(value: object) -> object:
    if isinstance(value, bool):  # it would pass for 0 or 1
        raise ValueError(f"expected a number; got {str(value).lower()}")
    return value


def _location(value: object) -> object:
    if value == "":  # it would pass for the working directory
        raise ValueError("expected a path; got nothing")
    # No shell has expanded a "~" that comes from a file.
    return os.path.expanduser(value) if isinstance(value, str | Path) else value  # noqa: PTH111


def _size(value: object) -> int:
    try:
        return int(TypeAdapter(ByteSize).validate_python(_no_flag(value)))
    except ValidationError:
        raise ValueError(f"expected a size, such as 512MiB; got {value!r}") from None


def _patterns(value: object) -> object:
    """A variable has them between commas."""
    return [each.strip() for each in value.split(",")] if isinstance(value, str) else value


Pattern = Annotated[str, Field(min_length=1)]
HostPort = Annotated[Address, BeforeValidator(Address.parse)]
Integer = Annotated[int, BeforeValidator(_no_flag)]
Size = Annotated[int, BeforeValidator(_size)]
Location = Annotated[Path, BeforeValidator(_location)]


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    listen: HostPort = Address.parse(DEFAULT_ADDRESS)
    metrics_listen: HostPort = Address("127.0.0.1", 9464)
    shards: Annotated[Integer, Field(ge=1, le=MAX_SHARDS)] | None = None
    first_shard_port: Annotated[Integer, Field(ge=1, le=65_535 - MAX_SHARDS)] | None = None
    first_stream_port: Annotated[Integer, Field(ge=1, le=65_535 - MAX_SHARDS)] | None = None
    device: Literal["auto", "cpu", "npu"] = "auto"
    deterministic: bool = False
    ray_address: Annotated[str, Field(min_length=1)] | None = None
    data_dir: Location = Path("embedserve-data")
    in_memory: bool = False
    fsync: Literal["interval", "always"] = "interval"
    spare: bool | None = None
    frozen_after_s: Annotated[Integer, Field(ge=2)] = 60
    log_format: Literal["text", "json"] = "text"

    tls_cert: Location | None = None
    tls_key: Location | None = None
    tls_client_ca: Location | None = None
    tokens_file: Location | None = None
    tokens: SecretStr | None = None
    insecure: bool = False

    follow: HostPort | None = None
    follow_tables: Annotated[tuple[Pattern, ...], BeforeValidator(_patterns)] = ()
    follow_token: SecretStr | None = None
    follow_tls: bool = False
    follow_tls_ca: Location | None = None
    follow_tls_cert: Location | None = None
    follow_tls_key: Location | None = None
    follow_server_name: str | None = None

    # The least sizes leave room for what the Python client sends, and asks for, in one message.
    max_message_bytes: Annotated[Size, Field(ge=8 * MIB, le=2_000 * MIB)] = Limits.max_message_bytes
    max_reply_bytes: Annotated[Size, Field(ge=32 * MIB, le=2_000 * MIB)] = Limits.max_reply_bytes
    max_bytes_in_flight: Annotated[Size, Field(ge=8 * MIB)] = Limits.max_bytes_in_flight
    max_streams: Annotated[Integer, Field(ge=8, le=10**6)] = Limits.max_streams
    max_tables: Annotated[Integer, Field(ge=1)] = Limits.max_tables
    max_writers: Annotated[Integer, Field(ge=1)] = Limits.max_writers
    max_shard_memory_bytes: Annotated[Size, Field(ge=MIB)] | None = None

    @property
    def limits(self) -> Limits:
        return Limits(**{field.name: getattr(self, field.name) for field in fields(Limits)})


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
    if "follow" not in settings and (keys := [key for key in settings if key.startswith("follow")]):
        raise InvalidArgument(f"the setting {keys[0]} is for a follower; give --follow too")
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
    if key == "tokens":  # never repeated
        return 'expected one string, "ROLE:TOKEN,ROLE:TOKEN"'
    if key == "follow_token":
        return "expected one string"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    return f"{problem['msg'][0].lower()}{problem['msg'][1:]}; got {problem['input']!r}"
