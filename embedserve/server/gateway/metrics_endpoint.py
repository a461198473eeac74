"""`/metrics` for the whole cluster, on one port, with `/live` and `/ready` for probes."""

import asyncio
from collections.abc import Iterable
from functools import partial
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from embedserve.core.errors import FailedPrecondition
from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.rpc.context import ServerContext
from embedserve.wire.addresses import Address


class MetricsEndpoint(Collector):
    """Each scrape asks every shard. One that does not answer at once is reported as down."""

    def __init__(self, address: Address, coordinator: Coordinator, own: ServerContext) -> None:
        self._coordinator, self._own = coordinator, own
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(address.port, address.host, registry)
        except OSError as error:
            raise FailedPrecondition(f"cannot listen on {address}: {error.strerror}") from None
        self.address = Address(address.host, self._server.server_port)
        self.is_ready = False
        self._server.set_app(partial(self._route, make_wsgi_app(registry)))

    def collect(self) -> Iterable[Metric]:
        return asyncio.run_coroutine_threadsafe(self._gather(), self._loop).result()

    async def close(self) -> None:
        await asyncio.to_thread(self._server.shutdown)
        self._server.server_close()

    def _route(
        self, metrics: WSGIApplication, request: WSGIEnvironment, respond: StartResponse
    ) -> Iterable[bytes]:
        """Kubernetes's own gRPC probe cannot speak TLS."""
        path = request["PATH_INFO"]
        if path not in ("/live", "/ready"):
            return metrics(request, respond)
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()  # the loop turns
        status = "200 OK" if self.is_ready or path == "/live" else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    async def _gather(self) -> Iterable[Metric]:
        answers = await self._coordinator.shards.those_answering(lambda control: control.metrics())
        up = GaugeMetricFamily("embedserve_shard_up", "1 if the shard answers.", labels=["shard"])
        mode = GaugeMetricFamily(
            "embedserve_table_deterministic",
            "1 in deterministic mode, 0 in fast.",
            labels=["table"],
        )
        for table in self._coordinator.known_tables:
            mode.add_metric([table.name], table.deterministic)
        merged = {family.name: family for family in (up, mode, *self._own.families())}
        for shard, families in enumerate(answers):
            up.add_metric([str(shard)], families is not None)
            for family in families or ():
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return list(merged.values())
