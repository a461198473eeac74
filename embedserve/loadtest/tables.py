"""The tables of a run: its scratch tables, which it makes, and the live ones, which it finds."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace

import numpy as np

from embedserve import Client, InvalidArgument
from embedserve.core.dtypes import DTYPES
from embedserve.loadtest.scratch import Scratch, scratch_name, scratch_table
from embedserve.loadtest.servers import Servers
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.shape import Shape, TableShape
from embedserve.loadtest.traffic import MOST_DRAWS, Recorded, Traffic
from embedserve.loadtest.workloads import LoadedTable, workload_of

_INDEX_BYTES_PER_ROW = 32  # at the least
_LONGEST_LABEL = 50  # characters of a shape's name that are sure to fit into a table's


@dataclass
class Tables:
    """`scratch` is by the name in the shape, or by "" without one."""

    loaded: list[LoadedTable] = field(default_factory=list)
    scratch: dict[str, Scratch] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def open_tables(servers: Servers, settings: Settings, stack: ExitStack) -> Tables:
    """The scratch tables are still empty, and are dropped when `stack` closes."""
    if settings.shape:
        return _open_shape(servers, settings, settings.shape, stack)
    workload = workload_of(settings)
    servers.check_room(_size_bytes(settings))
    made = scratch_table(servers.primary, scratch_name(), settings, trained=workload.trained)
    table = stack.enter_context(made)
    scratch = Scratch(table, settings, Traffic(settings, in_bags=workload.in_bags))
    if workload.prepare:
        workload.prepare(scratch)
    return Tables([LoadedTable(table.name, scratch.traffic)], {"": scratch})


def _open_shape(servers: Servers, settings: Settings, shape: Shape, stack: ExitStack) -> Tables:
    tables, client = Tables(), servers.primary
    recorded: dict[str, Recorded] = {}
    if settings.replay:
        from embedserve.loadtest.trace import read_trace  # which loads pyarrow

        trace = read_trace(settings.replay, shape)
        recorded, tables.notes = trace.tables, trace.notes + _notes_on_gaps(shape, trace.tables)
    each = {}
    for number, table in enumerate(shape.tables):
        if table.name in recorded:
            table = replace(table, batch=int(recorded[table.name].keys.sizes.max()))
        own = settings.for_table(_as_served(client, table) if table.live else table)
        each[table] = replace(own, seed=(settings.seed + number) % 2**64)
    servers.check_room(sum(_size_bytes(own) for table, own in each.items() if not table.live))
    most_draws = min(MOST_DRAWS, 2 * MOST_DRAWS // len(each))
    prefix = scratch_name()
    for number, (table, own) in enumerate(each.items()):
        name, in_bags = table.name, bool(table.bag_size)
        traffic = Traffic(own, in_bags=in_bags, recorded=recorded.get(name), most_draws=most_draws)
        if not table.live:
            name = f"{prefix}-{name if len(name) <= _LONGEST_LABEL else number}"
            made = stack.enter_context(scratch_table(client, name, own, trained=in_bags))
            tables.scratch[table.name] = Scratch(made, own, traffic)
        tables.loaded.append(LoadedTable(name, traffic, table.live))
    return tables


def _notes_on_gaps(shape: Shape, recorded: dict[str, Recorded]) -> list[str]:
    read = list(shape.tables) if shape.read_share else []
    pushed = [table for table in shape.tables if not table.live] if shape.read_share < 1 else []
    notes = []
    for kind, tables in (("lookup", read), ("push", pushed)):
        has_keys = np.any([recorded[table.name].keys.sizes for table in tables], axis=0)
        if tables and not has_keys.all():
            notes.append(
                f"{1 - has_keys.mean():.2%} of the trace's requests have no keys for a {kind}. "
                "Those are neither sent nor counted."
            )
    return notes


def _as_served(client: Client, table: TableShape) -> TableShape:
    served = client.table(table.name)
    for what, given, actual in (
        ("dim", table.dim, served.dim),
        ("dtype", table.dtype, served.dtype),
    ):
        if given not in (None, actual):
            raise InvalidArgument(
                f"the live table {table.name!r} has the {what} {actual}, and the shape says {given}"
            )
    return replace(table, dim=served.dim, dtype=served.dtype)


def _size_bytes(settings: Settings) -> int:
    return settings.keys * (settings.dim * DTYPES[settings.dtype].itemsize + _INDEX_BYTES_PER_ROW)
