"""ModelService."""

import logging
from dataclasses import asdict

from embedserve.core import publishing
from embedserve.core.catalog import Catalog, Matrices
from embedserve.core.scalars import as_name
from embedserve.core.updates import as_matrix
from embedserve.server.gateway.coordinator import Coordinator, Proposal
from embedserve.server.rpc.method import Handler
from embedserve.v1 import models_pb2 as pb

_log = logging.getLogger(__name__)


class ModelService:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def handlers(self) -> dict[str, Handler]:
        return {
            "Publish": self._publish,
            "Rollback": self._rollback,
            "PruneModel": self._prune,
            "ListModels": self._list,
        }

    async def _publish(self, request: pb.PublishRequest, _: memoryview) -> pb.PublishResponse:
        model = as_name(request.model, "a model's name")
        staged = publishing.checked_staging(dict(sorted(request.tables.items())))
        keep = publishing.as_keep(request.keep if request.HasField("keep") else 1)
        same_shape = request.same_shape or not request.HasField("same_shape")

        async def propose(catalog: Catalog) -> Proposal:
            later = publishing.publish(catalog, model, staged, keep, same_shape=same_shape)
            return Proposal(later, self._matrices(catalog, later))

        version = (await self._coordinator.change(propose)).version
        _log.info("published model %r as version %d: %s", model, version, staged)
        return pb.PublishResponse(version=version)

    async def _rollback(self, request: pb.RollbackRequest, _: memoryview) -> pb.RollbackResponse:
        model = as_name(request.model, "a model's name")

        async def propose(catalog: Catalog) -> Proposal:
            later = publishing.rollback(catalog, model)
            return Proposal(later, self._matrices(catalog, later))

        tables = (await self._coordinator.change(propose)).visible
        version = max((t.published_version for t in tables if t.model == model), default=0)
        _log.info("rolled model %r back to version %d", model, version)
        return pb.RollbackResponse(version=version)

    async def _prune(self, request: pb.PruneModelRequest, _: memoryview) -> pb.PruneModelResponse:
        model = as_name(request.model, "a model's name")

        async def propose(catalog: Catalog) -> Proposal:
            return Proposal(publishing.prune(catalog, model, request.keep))

        await self._coordinator.change(propose)
        return pb.PruneModelResponse()

    async def _list(self, _request: pb.ListModelsRequest, _: memoryview) -> pb.ListModelsResponse:
        models = publishing.models(self._coordinator.catalog)
        return pb.ListModelsResponse(models=map(asdict, models))

    def _matrices(self, present: Catalog, later: Catalog) -> Matrices:
        """Of each table that has taken over rows: those rows' own, or else its predecessor's."""
        matrices, matrices_of = {}, self._coordinator.matrices_of
        for table in later.since(present).changed:
            known = matrices_of(table) | matrices_of(present.by_id[table.adopted_id])
            for projection in table.projections:
                matrices[table.id, projection.name] = as_matrix(table, known[projection.name])
        return matrices
