"""The calls of MonitoringService. Of several servers, they ask the one that reads go to."""

from functools import partial
from typing import TypeVar

from google.protobuf.message import Message

from embedserve.client.session import Session
from embedserve.core.activity import (
    MAX_HOT_KEYS,
    Activity,
    HotKey,
    HotKeys,
    ProcessActivity,
    TableActivity,
)
from embedserve.core.deadline import Deadline
from embedserve.core.definition import TableRef
from embedserve.core.scalars import as_flag, as_integer
from embedserve.v1 import monitoring_pb2 as pb
from embedserve.wire.messages.reports import decode_report

M = TypeVar("M", bound=Message)


async def fetch_activity(session: Session, timeout_s: float | None) -> Activity:
    deadline = session.deadline(timeout_s)
    ask = partial(_ask, "GetActivity", pb.GetActivityRequest(), pb.GetActivityResponse, deadline)
    reply = await session.on_any_server(ask, deadline)
    return Activity(
        reply.time_ms,
        [decode_report(ProcessActivity, process) for process in reply.processes],
        [decode_report(TableActivity, table) for table in reply.tables],
        list(reply.latency_bounds_s),
    )


async def fetch_hot_keys(
    session: Session, table: TableRef, k: int, pushed: bool, timeout_s: float | None
) -> HotKeys:
    k, pushed = (
        as_integer(k, f"table {table.name!r}: k", 1, MAX_HOT_KEYS),
        as_flag(pushed, "pushed"),
    )
    request = pb.GetHotKeysRequest(table=table._asdict(), k=k, pushed=pushed)
    deadline = session.deadline(timeout_s)
    ask = partial(_ask, "GetHotKeys", request, pb.GetHotKeysResponse, deadline)
    reply = await (ask(session) if pushed else session.on_any_server(ask, deadline))
    keys = [decode_report(HotKey, key) for key in reply.keys]
    return HotKeys(keys, list(reply.shard_shares), reply.sampled)


async def _ask(
    method: str, request: Message, response: type[M], deadline: Deadline, session: Session
) -> M:
    await session.require("monitoring", deadline)
    return await session.call(method, request, response, deadline)
