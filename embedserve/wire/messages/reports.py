"""Status and listing messages, whose fields are those of the classes in `core.reports`."""

from dataclasses import fields
from typing import TYPE_CHECKING, TypeVar

from google.protobuf.message import Message

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Report = TypeVar("Report", bound="DataclassInstance")


def decode_report(kind: type[Report], message: Message) -> Report:
    values = {field.name: getattr(message, field.name) for field in fields(kind)}
    return kind(
        **{k: v if isinstance(v, str | int | float) else list(v) for k, v in values.items()}
    )
