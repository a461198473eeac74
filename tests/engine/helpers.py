"""Short ways to drive a store."""

from dataclasses import replace

import numpy as np

from embedserve.core.definition import define_table
from embedserve.core.reads import Read
from embedserve.core.tickets import Ticket
from embedserve.core.updates import Operation, checked_update
from embedserve.engine.changes import Install
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.store import Store

DEVICE = CpuDevice()


def store_with(*definitions):
    store = Store(DEVICE)
    for definition in definitions:
        store.apply(Install(store.catalog.create(definition), {}))
    return store


def defined(name="items", dim=2, dtype="float32", *, deterministic=False, **settings):
    return replace(define_table(name, dim, dtype, **settings), deterministic=deterministic)


def update(table, operation, keys, values=None, **options):
    return checked_update(table, Operation(operation), keys, values, **options)


def ticket(writer, sequence, **fields):
    return Ticket(writer.encode().ljust(16), sequence, **{"first_sent_ms": 1} | fields)


def read(table, keys, **options):
    return table.read(Read(table.definition, np.array(keys, np.int64), **options)).rows


def drain(cursor):
    chunks = []
    while not cursor.finished:
        chunks += cursor.advance()
    return chunks


def by_key(chunks):
    """Each row's bytes, by unsigned key. No key may come twice."""
    rows = [
        (int(key) % 2**64, row.tobytes())
        for chunk in chunks
        for key, row in zip(chunk.keys, chunk.arrays["rows"], strict=True)
    ]
    assert len(dict(rows)) == len(rows)
    return dict(rows)


def rows_of(table):
    return by_key(drain(table.cursor()))


def rows_of_model(model):
    return {key: row.tobytes() for key, row in model.rows.items()}
