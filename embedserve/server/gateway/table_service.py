"""TableService."""

import asyncio
import logging
from dataclasses import asdict, replace

from embedserve.core.catalog import CHANGEABLE_SETTINGS, FIXED_SETTINGS, Catalog, differences
from embedserve.core.definition import TableDefinition, altered
from embedserve.core.dtypes import Array
from embedserve.core.errors import AlreadyExists, NotFound
from embedserve.core.initializers import seed_from_name
from embedserve.core.reports import GroupStatus
from embedserve.core.scalars import as_name
from embedserve.core.updates import as_matrix
from embedserve.server.gateway.coordinator import Coordinator, Proposal, Propose
from embedserve.server.rpc.method import Handler
from embedserve.v1 import common_pb2
from embedserve.v1 import tables_pb2 as pb
from embedserve.wire.messages.definitions import (
    decode_changes,
    decode_new_table,
    decode_ref,
    encode_table,
)
from embedserve.wire.messages.tensors import decode_values, in_rows, tensor_field

_log = logging.getLogger(__name__)


class TableService:
    def __init__(self, coordinator: Coordinator, *, deterministic: bool) -> None:
        self._coordinator, self._shards = coordinator, coordinator.shards
        self._deterministic = deterministic

    def handlers(self) -> dict[str, Handler]:
        return {
            "CreateTable": self._create,
            "DescribeTable": self._describe,
            "ListTables": self._list,
            "AlterTable": self._alter,
            "RenameTable": self._rename,
            "DropTable": self._drop,
            "Count": self._count,
            "Digest": self._digest,
            "SetProjection": self._set_projection,
            "DropProjection": self._drop_projection,
            "ListGroups": self._list_groups,
            "DropGroup": self._drop_group,
        }

    async def _create(
        self, request: pb.CreateTableRequest, _: memoryview
    ) -> pb.CreateTableResponse:
        has_mode = request.table.HasField("deterministic")
        wanted = decode_new_table(request.table, self._deterministic)

        async def propose(catalog: Catalog) -> Proposal:
            present = catalog.by_name.get(wanted.name)
            if present is None or not request.exist_ok:
                return Proposal(catalog.create(wanted))
            if different := _departures(present, wanted, has_mode):
                raise AlreadyExists(f"{present} exists, but its {' and its '.join(different)}")
            return Proposal(catalog)

        catalog = await self._coordinator.change(propose)
        return pb.CreateTableResponse(table=encode_table(catalog.by_name[wanted.name]))

    async def _describe(
        self, request: pb.DescribeTableRequest, _: memoryview
    ) -> pb.DescribeTableResponse:
        return pb.DescribeTableResponse(table=encode_table(self._table(request.table)))

    async def _list(self, _request: pb.ListTablesRequest, _: memoryview) -> pb.ListTablesResponse:
        catalog = self._coordinator.catalog
        tables = map(encode_table, sorted(catalog.visible, key=lambda table: table.name))
        return pb.ListTablesResponse(tables=tables, catalog_version=catalog.version)

    async def _alter(self, request: pb.AlterTableRequest, _: memoryview) -> pb.AlterTableResponse:
        changes = decode_changes(request)

        async def propose(catalog: Catalog) -> Proposal:
            table = self._table(request.table)
            wanted = altered(table, **changes)
            return Proposal(catalog if wanted == table else catalog.alter(wanted))

        return pb.AlterTableResponse(table=await self._change(request.table, propose))

    async def _rename(
        self, request: pb.RenameTableRequest, _: memoryview
    ) -> pb.RenameTableResponse:
        name = as_name(request.name, "a table's name")

        async def propose(catalog: Catalog) -> Proposal:
            table, matrices_of = self._table(request.table), self._coordinator.matrices_of
            later = catalog.rename(table, name, replacing=request.replace)
            renamed = later.by_name[name]
            matrices = matrices_of(table) | matrices_of(renamed)
            return Proposal(later, {(renamed.id, p): matrix for p, matrix in matrices.items()})

        catalog = await self._coordinator.change(propose)
        return pb.RenameTableResponse(table=encode_table(catalog.by_name[name]))

    async def _drop(self, request: pb.DropTableRequest, _: memoryview) -> pb.DropTableResponse:
        dropped: list[TableDefinition] = []

        async def propose(catalog: Catalog) -> Proposal:
            try:
                table = self._table(request.table)
            except NotFound:
                if request.missing_ok:
                    return Proposal(catalog)
                raise
            dropped.append(table)
            return Proposal(catalog.drop(table))

        await self._coordinator.change(propose)
        for table in dropped:
            _log.info("dropped %s", table)
        return pb.DropTableResponse()

    async def _count(self, request: pb.CountRequest, _: memoryview) -> pb.CountResponse:
        table = self._table(request.table)
        return pb.CountResponse(
            rows=sum(await self._shards.each(lambda control: control.count(table)))
        )

    async def _digest(self, request: pb.DigestRequest, _: memoryview) -> pb.DigestResponse:
        table = self._table(request.table)
        shares = await self._shards.each(lambda control: control.digest(table, request.state))
        return pb.DigestResponse(digest=f"{sum(shares) % 2**128:032x}")

    async def _set_projection(
        self, request: pb.SetProjectionRequest, payload: memoryview
    ) -> pb.SetProjectionResponse:
        name = as_name(request.name, "a projection's name")

        async def propose(catalog: Catalog) -> Proposal:
            table = self._table(request.table)
            matrix = await asyncio.to_thread(_decode_matrix, table, request, payload)  # of 64 MiB
            later = catalog.set_projection(table, name, matrix.shape[1])
            return Proposal(later, {(table.id, name): matrix})

        return pb.SetProjectionResponse(table=await self._change(request.table, propose))

    async def _drop_projection(
        self, request: pb.DropProjectionRequest, _: memoryview
    ) -> pb.DropProjectionResponse:
        async def propose(catalog: Catalog) -> Proposal:
            return Proposal(catalog.drop_projection(self._table(request.table), request.name))

        return pb.DropProjectionResponse(table=await self._change(request.table, propose))

    async def _list_groups(
        self, request: pb.ListGroupsRequest, _: memoryview
    ) -> pb.ListGroupsResponse:
        groups = await self._groups(self._table(request.table))
        return pb.ListGroupsResponse(groups=map(asdict, groups))

    async def _drop_group(
        self, request: pb.DropGroupRequest, _: memoryview
    ) -> pb.DropGroupResponse:
        table = self._table(request.table)
        if all(group.name != request.name for group in await self._groups(table)):
            raise NotFound(f"{table} has no open group {request.name!r}")
        await self._shards.each(lambda control: control.drop_group(table, request.name))
        return pb.DropGroupResponse()

    def _table(self, ref: common_pb2.TableRef) -> TableDefinition:
        return self._coordinator.resolve(decode_ref(ref))

    async def _change(self, ref: common_pb2.TableRef, propose: Propose) -> pb.Table:
        catalog = await self._coordinator.change(propose)
        return encode_table(catalog.resolve(decode_ref(ref)._replace(version=0)))

    async def _groups(self, table: TableDefinition) -> list[GroupStatus]:
        merged: dict[str, GroupStatus] = {}
        for groups in await self._shards.each(lambda control: control.groups(table)):
            for group in groups:
                merged[group.name] = _least_advanced(merged.get(group.name, group), group)
        return list(merged.values())


def _departures(present: TableDefinition, wanted: TableDefinition, has_mode: bool) -> list[str]:
    """Why `exist_ok` cannot give this table. The call that once created it must go on working."""
    start = wanted.initializer
    if start and present.initializer and start.seed == seed_from_name(wanted.name):
        # The present seed may be the default of an earlier name.
        wanted = replace(wanted, initializer=replace(start, seed=present.initializer.seed))
    first = present.created_as or present
    changeable = [*CHANGEABLE_SETTINGS, *["deterministic"] * has_mode]
    not_as_first = [each for each in changeable if getattr(first, each) != getattr(wanted, each)]
    if wanted.is_stochastic == present.is_stochastic:  # nearest is nearest, by choice or not
        wanted = replace(wanted, rounding=present.rounding)
    return differences(present, wanted, [*FIXED_SETTINGS, *not_as_first])


def _decode_matrix(
    table: TableDefinition, request: pb.SetProjectionRequest, payload: memoryview
) -> Array:
    values = decode_values(table, payload, tensor_field(request.packed_matrix, request.matrix))
    return as_matrix(table, in_rows(table, values, table.dim, max(1, len(values) // table.dim)))


def _least_advanced(one: GroupStatus, other: GroupStatus) -> GroupStatus:
    """One group as two shards see it."""
    return replace(
        one,
        next_steps=[min(steps) for steps in zip(one.next_steps, other.next_steps, strict=False)],
        left=sorted({*one.left} & {*other.left}),
        missing=sorted({*one.missing, *other.missing}),
        epoch=max(one.epoch, other.epoch),
    )
