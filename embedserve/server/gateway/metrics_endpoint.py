"""`/metrics` for the whole cluster, on one port, with `/live` and `/ready` for probes."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from embedserve.server.gateway.coordinator import Coordinator
from embedserve.server.gateway.http_port import HttpPort, respond
from embedserve.server.rpc.context import ServerContext
from embedserve.wire.addresses import Address

_SCRAPES_AT_ONCE = 2


class MetricsEndpoint(Collector):
    """Each scrape asks every shard. One that does not answer at once is reported as down."""

    def __init__(
        self,
        address: Address,
        coordinator: Coordinator,
        own: ServerContext,
        more: Callable[[], list[Metric]] = list,
    ) -> None:
        self._coordinator, self._own, self._more = coordinator, own, more
        self._loop = asyncio.get_running_loop()
        registry = CollectorRegistry()
        registry.register(self)
        self._metrics = make_wsgi_app(registry)
        # Writing out many tables' metrics takes too long for the event loop.
        self._threads = ThreadPoolExecutor(_SCRAPES_AT_ONCE, "embedserve-metrics")
        refusals = own.metrics.refusals
        refusals["metrics_connections"] = 0
        self._port = HttpPort(
            address, self._answer, lambda: refusals.update(["metrics_connections"])
        )
        self.address = self._port.address
        self.is_ready = False

    def collect(self) -> Iterable[Metric]:
        return asyncio.run_coroutine_threadsafe(self._gather(), self._loop).result()

    async def close(self) -> None:
        await self._port.close()
        await asyncio.to_thread(self._threads.shutdown, cancel_futures=True)

    async def _answer(self, request: WSGIEnvironment) -> bytes:
        if request["PATH_INFO"] in ("/live", "/ready"):
            return respond(self._probe, request)
        return await self._loop.run_in_executor(self._threads, respond, self._metrics, request)

    def _probe(self, request: WSGIEnvironment, start: StartResponse) -> Iterable[bytes]:
        """Kubernetes's own gRPC probe cannot speak TLS."""
        is_well = self.is_ready or request["PATH_INFO"] == "/live"
        status = "200 OK" if is_well else "503 Service Unavailable"
        start(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    async def _gather(self) -> Iterable[Metric]:
        answers = await self._coordinator.shards.those_answering(lambda control: control.metrics())
        up = GaugeMetricFamily("embedserve_shard_up", "1 if the shard answers.", labels=["shard"])
        mode = GaugeMetricFamily(
            "embedserve_table_deterministic",
            "1 in deterministic mode, 0 in fast.",
            labels=["table"],
        )
        published = GaugeMetricFamily(
            "embedserve_table_published_version",
            "The publish that the table's rows came from.",
            labels=["model", "table"],
        )
        for table in self._coordinator.known_tables:
            if table.model:
                published.add_metric([table.model, table.name], table.published_version)
            mode.add_metric([table.name], table.deterministic)
        own = up, mode, published, *self._own.families(), *self._more()
        merged = {family.name: family for family in own}
        for shard, families in enumerate(answers):
            up.add_metric([str(shard)], families is not None)
            for family in families or ():
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return list(merged.values())
