"""MonitoringService."""

from dataclasses import asdict

from embedserve.core.activity import LATENCY_BOUNDS_S, MAX_HOT_KEYS
from embedserve.core.clock import now_ms
from embedserve.core.scalars import as_integer
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.metrics.process import process_activity
from embedserve.server.metrics.requests import RequestMetrics
from embedserve.server.rpc.method import Handler
from embedserve.v1 import monitoring_pb2 as pb
from embedserve.wire.messages.definitions import decode_ref

_DEFAULT_HOT_KEYS = 10


class MonitoringService:
    """`own` counts the gateway's requests, where there is a gateway."""

    def __init__(self, coordinator: Coordinator, own: RequestMetrics | None = None) -> None:
        self._coordinator, self._own = coordinator, own

    def handlers(self) -> dict[str, Handler]:
        return {"GetActivity": self._activity, "GetHotKeys": self._hot_keys}

    async def _activity(
        self, _request: pb.GetActivityRequest, _: memoryview
    ) -> pb.GetActivityResponse:
        answers = await self._coordinator.shards.those_answering(lambda each: each.activity())
        reply = pb.GetActivityResponse(time_ms=now_ms(), latency_bounds_s=LATENCY_BOUNDS_S)
        tables = {
            table.id: reply.tables.add(name=table.name, id=table.id)
            for table in sorted(self._coordinator.known_tables, key=lambda table: table.name)
        }
        for process, shares in filter(None, answers):
            reply.processes.add(**asdict(process))
            for share in shares:
                if (table := tables.get(share.id)) is not None:
                    table.rows_read += share.rows_read
                    table.rows_missed += share.rows_missed
                    table.rows_pushed += share.rows_pushed
                    table.last_write_ms = max(table.last_write_ms, share.last_write_ms)
        if self._own:
            reply.processes.add(**asdict(self._own.added_to(process_activity("gateway"))))
        return reply

    async def _hot_keys(
        self, request: pb.GetHotKeysRequest, _: memoryview
    ) -> pb.GetHotKeysResponse:
        table = self._coordinator.resolve(decode_ref(request.table))
        k = as_integer(request.k or _DEFAULT_HOT_KEYS, f"{table}: k", 1, MAX_HOT_KEYS)
        shards = await self._coordinator.shards.each(
            lambda control: control.hot_keys(table, k, request.pushed)
        )
        total = sum(shard.total for shard in shards) or 1.0
        keys = [
            pb.HotKey(key=key, share=amount / total, shard=number)
            for number, shard in enumerate(shards)
            for key, amount in shard.amounts.items()
        ]
        return pb.GetHotKeysResponse(
            keys=sorted(keys, key=lambda hot: (-hot.share, hot.key))[:k],
            shard_shares=[shard.total / total for shard in shards],
            sampled=sum(shard.sampled for shard in shards),
        )
