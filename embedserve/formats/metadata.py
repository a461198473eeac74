"""A table's definition inside a file: the API's `Table` message, as JSON."""

from dataclasses import replace

from google.protobuf import json_format

from embedserve import InvalidArgument, TableDefinition
from embedserve.v1 import tables_pb2
from embedserve.wire.messages.definitions import decode_new_table, encode_table

METADATA_KEY = "embedserve.table"


def encode_definition(table: TableDefinition) -> str:
    settings = replace(table, id=0, version=0, projections=(), restored_version=0, adopted_id=0)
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
