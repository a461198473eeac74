import asyncio
import urllib.request

from grpc_health.v1 import health_pb2, health_pb2_grpc

from embedserve.core.catalog import Catalog
from embedserve.server.config import Config
from embedserve.server.gateway.gateway import Gateway
from embedserve.server.rpc.access import load_access
from embedserve.v1.tables_pb2 import ListTablesRequest
from tests.support.raw import RawClient, failure


def test_a_gateway_is_alive_but_not_ready_until_its_shards_are():
    def probe(address, metrics):
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        with RawClient(str(address)) as raw:
            health = health_pb2_grpc.HealthStub(raw.channel).Check(health_pb2.HealthCheckRequest())
        codes = [opener.open(f"http://{metrics}/{path}").status for path in ("live", "ready")]
        return health.ServingStatus.Name(health.status), *codes

    def refusal(address):
        with RawClient(str(address)) as raw:
            return failure(raw.tables.ListTables, ListTablesRequest())[0]

    async def main():
        config = Config(listen="127.0.0.1:0", metrics_listen="127.0.0.1:0")
        gateway = Gateway(config, [object()], None, *load_access(config))
        places = await gateway.start(), gateway.metrics.address
        assert await asyncio.to_thread(probe, *places) == ("NOT_SERVING", 200, 503)
        assert await asyncio.to_thread(refusal, places[0]) == "UNAVAILABLE"
        gateway.coordinator._catalog = Catalog()  # as once the shards have told it theirs
        await gateway.declare_ready()
        assert await asyncio.to_thread(probe, *places) == ("SERVING", 200, 200)
        await gateway.stop()

    asyncio.run(main())
