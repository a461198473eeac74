"""A table's definition inside a file: the API's `Table` message, as JSON."""

from typing import Any

from google.protobuf import json_format

from embedserve import InvalidArgument, TableDefinition
from embedserve.core.catalog import CHANGEABLE_SETTINGS, FIXED_SETTINGS
from embedserve.v1 import tables_pb2
from embedserve.wire.messages.definitions import decode_new_table, encode_table

METADATA_KEY = "embedserve.table"
_SETTINGS = (*FIXED_SETTINGS, *CHANGEABLE_SETTINGS, "deterministic")


def settings_of(table: TableDefinition) -> dict[str, Any]:
    """All that a user chooses, but the name."""
    return {setting: getattr(table, setting) for setting in _SETTINGS}


def encode_definition(table: TableDefinition) -> str:
    settings = TableDefinition(table.name, **settings_of(table))
    return json_format.MessageToJson(
        encode_table(settings), indent=None, preserving_proto_field_name=True
    )


def decode_definition(text: str | bytes | None) -> TableDefinition | None:
    if text is None:
        return None
    try:
        return decode_new_table(json_format.Parse(text, tables_pb2.Table()))
    except (json_format.ParseError, InvalidArgument) as error:
        raise InvalidArgument(f"the definition in {METADATA_KEY!r} is not valid: {error}") from None
