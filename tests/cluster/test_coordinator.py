"""Crashes at every step of a change of the catalog. The shards are real, but in this process."""

import asyncio
import itertools
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from functools import partial

import numpy as np
import pytest

from embedserve.core.definition import TableDefinition
from embedserve.core.errors import DataLoss, FailedPrecondition, ResourceExhausted, Unavailable
from embedserve.core.hashing import shard_of
from embedserve.core.tickets import Membership, Push
from embedserve.engine.device.cpu import CpuDevice
from embedserve.engine.settings import EngineSettings
from embedserve.engine.storage.data_directory import DataDirectory
from embedserve.server.gateway.coordinator import Coordinator, Proposal
from embedserve.server.gateway.registry import ShardRegistry
from embedserve.server.shard.control import ShardSettings
from embedserve.server.shard.server import ShardServer
from embedserve.wire.addresses import Address
from tests.engine.helpers import ticket, update

MATRIX = np.ones((2, 3), np.float32)


async def create(catalog):
    return Proposal(catalog.create(TableDefinition(f"table-{catalog.version}", 2)))


async def alter(catalog):
    return Proposal(catalog.alter(catalog.tables[-1], deterministic=True))


async def project(catalog):
    table = catalog.tables[-1]
    return Proposal(catalog.set_projection(table, "p", 3), {(table.id, "p"): MATRIX})


async def drop(catalog):
    return Proposal(catalog.drop(catalog.tables[-1]))


class Mortal:
    """Stands where Ray does. `traps` run once, ("before" or "after") a method."""

    def __init__(self, settings):
        self.settings, self.shard, self.traps = settings, None, {}

    async def start(self):
        self.shard = self.shard or await ShardServer.start(self.settings, CpuDevice(), "127.0.0.1")

    async def die(self):
        if shard := self.shard:
            self.shard = None
            await shard.stop()

    def __getattr__(self, method):
        async def call(*arguments, **options):
            await self._reach("before", method)
            answer = await getattr(self.shard, method)(*arguments, **options)
            await self._reach("after", method)
            return answer

        return call

    async def _reach(self, *moment):
        if trap := self.traps.pop(moment, None):
            await trap()
        if not self.shard:
            raise Unavailable("its process has gone")


class Cluster:
    def __init__(self, directory):
        self.in_memory = directory is None
        stored = () if self.in_memory else (directory.root, directory.run)
        listen = Address("127.0.0.1", 0)
        self.shards = [
            Mortal(ShardSettings(EngineSettings(id_, 2, *stored), listen)) for id_ in range(2)
        ]

    async def start(self):
        self.coordinator = Coordinator(ShardRegistry(self.shards), in_memory=self.in_memory)
        for id_ in range(2):
            await self.bring_back(id_)

    async def stop(self):
        for shard in self.shards:
            await shard.die()

    async def kill(self, id_):
        self.coordinator.shards.mark_down(self.coordinator.shards[id_], "killed")
        await self.shards[id_].die()

    async def bring_back(self, id_):
        await self.shards[id_].start()
        await self.coordinator.admit(self.coordinator.shards[id_])

    async def agreed_catalog(self):
        await self.coordinator.exclusively(partial(asyncio.sleep, 0))
        for shard in self.shards:
            catalog, matrices = await shard.catalog()
            assert catalog == self.coordinator.catalog
            assert len(matrices) == sum(len(table.projections) for table in catalog.tables)
        return catalog


@asynccontextmanager
async def running(directory=None):
    cluster = Cluster(directory)
    await cluster.start()
    try:
        async with asyncio.timeout(600):
            await cluster.coordinator.change(create)
            yield cluster
    finally:
        await cluster.stop()


async def crash_during(cluster, propose, id_, moment, gateway_too):
    died = asyncio.Event()

    async def die():
        await cluster.kill(id_)
        died.set()

    cluster.shards[id_].traps[moment] = die
    change = asyncio.create_task(cluster.coordinator.change(propose))
    await died.wait()
    if gateway_too:
        change.cancel()
        await cluster.stop()
        await cluster.start()
    else:
        await cluster.bring_back(id_)
    with suppress(Unavailable, asyncio.CancelledError):
        await change


@pytest.mark.parametrize("gateway_too", [False, True])
@pytest.mark.parametrize("id_", [0, 1])
def test_a_change_is_made_everywhere_if_shard_0_stored_it_and_else_nowhere(
    tmp_path, id_, gateway_too
):
    async def scenario(directory):
        async with running(directory) as cluster:
            for moment in itertools.product(("before", "after"), ("prepare", "install")):
                stored = moment == ("after", "install") or (id_ and moment[1] == "install")
                for propose in (create, alter, project, drop):
                    before = cluster.coordinator.catalog
                    await crash_during(cluster, propose, id_, moment, gateway_too)
                    wanted = (await propose(before)).catalog
                    assert await cluster.agreed_catalog() == (wanted if stored else before)
                    if not stored:
                        assert await cluster.coordinator.change(propose) == wanted

    with closing(DataDirectory.open(tmp_path, 2, 2)) as directory:
        asyncio.run(scenario(directory))


@pytest.mark.parametrize("admitted", [False, True])
def test_an_in_memory_shard_0_that_restarts_during_a_change_still_reports_its_loss(admitted):
    async def scenario():
        async with running() as cluster:
            (table,) = cluster.coordinator.catalog.tables
            prepared = asyncio.Event()

            async def note_prepared():
                prepared.set()

            async def restart_shard_0():
                await prepared.wait()
                await cluster.kill(0)
                await (cluster.bring_back(0) if admitted else cluster.shards[0].start())

            cluster.shards[0].traps["after", "prepare"] = note_prepared
            cluster.shards[1].traps["after", "prepare"] = restart_shard_0
            with suppress(Unavailable):
                await cluster.coordinator.change(create)
            await cluster.bring_back(0)
            assert len((await cluster.agreed_catalog()).tables) == 1 + admitted
            with pytest.raises(DataLoss):
                await cluster.shards[0].count(table)

    asyncio.run(scenario())


@pytest.mark.parametrize("refuser", [0, 1])
@pytest.mark.parametrize("kind", ["projection", "restore"])
def test_a_change_that_one_shard_cannot_prepare_leaves_nothing_on_another(tmp_path, kind, refuser):
    async def scenario(directory):
        async with running(directory) as cluster:
            coordinator, other = cluster.coordinator, cluster.shards[1 - refuser]
            (table,), keys = coordinator.catalog.tables, np.arange(2000)
            own = keys[shard_of(keys, 2) == 1 - refuser]
            other.shard.engine.push(Push([update(table, "add", own, np.ones((len(own), 2)))]))
            folder = directory.begin_snapshot("s")
            await coordinator.shards.each(
                lambda control: control.save_snapshot(folder, coordinator.catalog.version)
            )
            directory.finish_snapshot(folder, "s", coordinator.catalog)
            size_bytes = other.shard.engine.store.size_bytes

            async def restore(catalog):
                return Proposal(catalog.restore([table]), {}, folder)

            async def refuse():
                raise ResourceExhausted("the disk is full")

            cluster.shards[refuser].traps["before", "prepare"] = refuse
            with pytest.raises(ResourceExhausted):
                await coordinator.change(restore if kind == "restore" else project)
            assert other.shard.engine.store.size_bytes == size_bytes
            other.shard.engine.checkpoint_if_due()
            assert not list(tmp_path.rglob("restore-*"))

    with closing(DataDirectory.open(tmp_path, 2, 2)) as directory:
        asyncio.run(scenario(directory))


def join(shard, table):
    member = Membership(table, "job", 0, 1, "join", 0, 0)
    shard.shard.engine.push(Push([], ticket("w", 1, pipelined=True, membership=member)))


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_group_that_opens_while_its_table_switches_mode_stops_the_switch_or_waits(moment):
    async def scenario():
        async with running() as cluster:
            (table,), shard = cluster.coordinator.catalog.tables, cluster.shards[1]

            async def open_group():
                with pytest.raises(Unavailable) if moment == "after" else nullcontext():
                    join(shard, table)

            shard.traps[moment, "prepare"] = open_group
            refusal = pytest.raises(FailedPrecondition, match="while group 'job' is open")
            with refusal if moment == "before" else nullcontext():
                await cluster.coordinator.change(alter)
            (table,) = cluster.coordinator.catalog.tables
            assert table.deterministic == (moment == "after")
            join(cluster.shards[0], table)

    asyncio.run(scenario())


def test_an_in_memory_shard_comes_back_after_one_table_has_replaced_another():
    async def replace(catalog):
        first, second = catalog.tables
        return Proposal(catalog.rename(second, first.name, replacing=True))

    async def scenario():
        async with running() as cluster:
            await cluster.coordinator.change(create)
            (table,) = (await cluster.coordinator.change(replace)).tables
            await cluster.kill(1)
            await cluster.bring_back(1)
            with pytest.raises(DataLoss):
                await cluster.shards[1].count(table)

    asyncio.run(scenario())
