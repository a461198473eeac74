"""The client's calls on whole models."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

from google.protobuf.message import Message

from embedserve.client.session import Session
from embedserve.core.errors import Error
from embedserve.core.publishing import Model, as_keep, checked_staging
from embedserve.core.scalars import as_flag, as_name
from embedserve.v1 import models_pb2 as pb
from embedserve.wire.messages.reports import decode_report

M = TypeVar("M", bound=Message)


class AsyncPublishing:
    _session: Session

    async def publish(
        self,
        model: str,
        tables: Mapping[str, str],
        *,
        keep: int = 1,
        same_shape: bool = True,
        timeout_s: float | None = None,
    ) -> int:
        """Give staged tables the live names, all at one moment. Returns the model's new version.

        `tables` maps each live name to its staged table. Readers carry on, and open writers are
        shut out. `keep` earlier versions stay in memory, for `rollback`.
        """
        request = pb.PublishRequest(
            model=as_name(model, "a model's name"),
            tables=checked_staging(tables),
            keep=as_keep(keep),
            same_shape=as_flag(same_shape, "same_shape"),
        )
        return (await self._change_model("Publish", request, pb.PublishResponse, timeout_s)).version

    async def rollback(self, model: str, *, timeout_s: float | None = None) -> int:
        """Undo the model's last publish, and drop its rows. Returns the version now live."""
        request = pb.RollbackRequest(model=as_name(model, "a model's name"))
        reply = await self._change_model("Rollback", request, pb.RollbackResponse, timeout_s)
        return reply.version

    async def prune(self, model: str, *, keep: int = 0, timeout_s: float | None = None) -> None:
        """Free the model's earlier versions, but for the latest `keep`."""
        request = pb.PruneModelRequest(model=as_name(model, "a model's name"), keep=as_keep(keep))
        await self._change_model("PruneModel", request, pb.PruneModelResponse, timeout_s)

    async def list_models(self, *, timeout_s: float | None = None) -> list[Model]:
        deadline = self._session.deadline(timeout_s)

        async def ask(session: Session) -> pb.ListModelsResponse:
            await session.require("publish", deadline)
            return await session.call("ListModels", b"", pb.ListModelsResponse, deadline)

        listed = await self._session.on_primary_if_up(ask, deadline)
        return [decode_report(Model, model) for model in listed.models]

    async def _change_model(
        self, method: str, request: Message, response: type[M], timeout_s: float | None
    ) -> M:
        session = self._session
        deadline = session.deadline(timeout_s)
        await session.require("publish", deadline)
        reply = await session.call(method, request, response, deadline, repeatable=False)
        with suppress(Error):  # the change is made, and a stale catalog mends itself
            await session.refresh(deadline)
        return reply
