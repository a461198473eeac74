"""Format version 1's tags and field names. A class may be renamed or gain a field; these stay."""

import json
from functools import partial

import pytest

from embedserve.engine.storage import data_directory, encoding  # noqa: F401 (it registers the tags)

RECORDS = {
    "Adagrad": "lr weight_decay eps",
    "Adam": "lr weight_decay betas eps",
    "Bags": "offsets weights",
    "Catalog": "version tables last_id",
    "Committed": "time_ms updates tickets members",
    "FileRef": "number mark size_bytes",
    "GroupDropped": "table name",
    "Head": "time_ms catalog row_counts forgotten_ms restore",
    "Installed": "version last_id changed dropped matrices",
    "Layout": "generation shard_count",
    "Matrix": "table projection values",
    "Normal": "mean std seed",
    "OpenGroup": "table name first_step next_steps left torn",
    "Projection": "name dim version",
    "RestorePrepared": "version file",
    "Rows": "table keys arrays",
    "RowwiseAdagrad": "lr weight_decay eps",
    "SGD": "lr weight_decay",
    "ShardManifest": "layout shard checkpoint checkpoint_record segments",
    "SnapshotManifest": "name created_ms tables images",
    "TableDefinition": "name dim dtype key_limit initializer deterministic id version projections "
    "restored_version optimizer ttl_s max_rows min_count adopted_id",
    "Uniform": "low high seed",
    "Writers": "positions",
}
# Any value will do for the other fields.
VALID = {"betas": [0.5, 0.5], "tables": [], "low": 0}

LIST_RECORDS = """
import json, embedserve.storage
from embedserve.storage.encoding import _field_names
print(json.dumps({cls.__name__: " ".join(fields) for cls, fields in _field_names.items()}))
"""


def test_these_are_the_released_records(run_released):
    assert json.loads(run_released("-c", LIST_RECORDS)) == RECORDS


@pytest.mark.parametrize("tag", RECORDS)
def test_a_record_is_read_and_written_as_released_whatever_its_class_is_called(tag, request):
    record = {"$": tag} | {field: VALID.get(field, 1) for field in RECORDS[tag].split()}
    text = json.dumps(record).encode()
    value = encoding.decode(len(text).to_bytes(8, "little") + text)
    cls = type(value)
    request.addfinalizer(partial(setattr, cls, "__name__", cls.__name__))
    cls.__name__ = "Renamed"
    (payload,), _ = encoding.encode(value)
    assert record.items() <= json.loads(payload[8:]).items()
