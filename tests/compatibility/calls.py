"""Every kind of call, checked against NumPy, on whichever embedserve is imported.

As a program: ADDRESS blocking|asyncio direct|gateway. It uses released names only.
"""

import asyncio
import inspect
import sys
import uuid

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import embedserve
from embedserve import SGD, Adagrad, Adam, AsyncClient, Client, Normal, RowwiseAdagrad, Uniform
from tests.compatibility.references import DIM, KEYS, Trained, pushes
from tests.support.model import ModelTable

OPTIMIZERS = [SGD(0.5), Adagrad(0.5), RowwiseAdagrad(0.5), Adam(0.5, betas=(0.5, 0.75))]
ONES = np.ones((len(KEYS), DIM), np.float32)


async def done(result):
    """Lets one text drive both clients."""
    return await result if inspect.isawaitable(result) else result


async def scanned(table, **options):
    """The pages joined, in the order of the keys."""
    pages = table.scan(**options)
    pages = [page async for page in pages] if hasattr(pages, "__aiter__") else list(pages)
    columns = [np.concatenate(parts) for parts in zip(*pages, strict=True)]
    return [column[np.argsort(columns[0])] for column in columns]


async def rows(client, create, random):
    for dtype, initializer in [
        ("float32", Normal(seed=1)),
        ("float16", Uniform(-1, 1, 2)),
        ("bfloat16", None),
        ("int32", None),
    ]:
        table = await create(dtype, initializer=initializer, deterministic=True)
        model = ModelTable(DIM, dtype, initializer)
        for method, arguments in pushes(model, random):
            await done(getattr(table, method)(*arguments))
            assert_array_equal(await done(table.get(KEYS)), model.get(KEYS), method, strict=True)
        found_rows, found = await done(table.get(KEYS, missing="zeros", return_found=True))
        assert_array_equal(found_rows, model.get(KEYS, "zeros"))
        assert_array_equal(found, model.contains(KEYS))
        assert_array_equal(await done(table.contains(KEYS)), found)
        assert await done(table.count()) == model.count()
        assert await done(table.digest()) == model.digest()
        keys, values = await scanned(table)
        assert_array_equal(keys, np.sort(KEYS[found]))
        assert_array_equal(values, model.get(keys))


async def large_calls(client, create, random):
    """Several messages each way, and a lookup whose reply leaves out the rows that repeat."""
    table, keys = await create(dim=1024), np.arange(3_000)
    values = random.standard_normal((len(keys), 1024), np.float32)
    await done(table.set(keys, values))
    for wanted in (keys, keys % 7):
        assert_array_equal(await done(table.get(wanted)), values[wanted])


async def many_tables_and_bags(client, create, random):
    tables = [await create(deterministic=mode) for mode in (False, True)]
    values = {table.name: random.integers(-9, 10, ONES.shape) for table in tables}
    for operation in ("set", "add"):
        await done(client.push_many({n: (KEYS, v) for n, v in values.items()}, operation))
    offsets, weights = [0, 4, 6, 22], random.integers(-3, 4, len(KEYS)).astype(np.float32)
    read = await done(client.get_many(dict.fromkeys(values, KEYS)))
    pooled = await done(client.pool_many(dict.fromkeys(values, (KEYS, offsets, weights))))
    for table in tables:
        expected = 2 * values[table.name]
        assert_array_equal(read[table.name], expected)
        weighted = weights[:, None] * expected
        assert_array_equal(pooled[table.name], np.add.reduceat(weighted, offsets))
        means = await done(table.pool(KEYS[:20].reshape(5, 4), mode="mean"))
        assert_array_equal(means, expected[:20].reshape(5, 4, DIM).mean(1))


async def training(client, create, random):
    for optimizer in OPTIMIZERS:
        table, trained = await create(optimizer=optimizer), Trained(optimizer)
        gradients = random.integers(1, 5, ONES.shape).astype(np.float32)
        await done(table.apply_gradients(KEYS, gradients))
        trained.step(gradients)
        await done(table.apply_gradients(KEYS, gradients[:2], [0, 10]))
        trained.step(np.repeat(gradients[:2], [10, len(KEYS) - 10], axis=0))
        await done(client.push_many({table.name: (KEYS, ONES)}, "gradients"))
        trained.step(ONES)
        trained.check(await done(table.get(KEYS)))
    state = random.integers(1, 9, (len(KEYS), 2 * DIM + 1)).astype(np.float32)
    await done(table.set_state(np.sort(KEYS), state))
    assert_array_equal((await scanned(table, state=True))[2], state)
    assert (await done(table.alter(lr=0.25))).optimizer.lr == 0.25


async def projections(client, create, random):
    table, matrix = await create(), random.integers(-3, 4, (DIM, 3))
    values = random.integers(-9, 10, ONES.shape)
    version = await done(table.set_projection("tower", matrix))
    await done(table.set(np.sort(KEYS), values))
    read = await done(table.get(np.sort(KEYS), projection="tower", return_version=True))
    assert_array_equal(read[0], values @ matrix)
    assert read[1] == version
    assert_array_equal((await scanned(table, projection="tower"))[1], values @ matrix)
    assert [each.name for each in await done(table.projections())] == ["tower"]
    await done(table.drop_projection("tower"))
    assert await done(table.projections()) == []


async def writers(client, create, random):
    table = await create(deterministic=True)
    writer = table.writer(window=4)
    for number in range(20):  # only the order sent gives 19 and a half
        await done(writer.set(KEYS, number * ONES))
        await done(writer.add(KEYS, ONES / 2))
    await done(writer.close())
    assert_array_equal(await done(table.get(KEYS)), 19.5 * ONES)

    first, second = (table.writer(group="job", rank=rank, world_size=2) for rank in range(2))
    await done(second.add(KEYS, ONES))
    await done(first.set(KEYS, 5 * ONES))
    for member in (first, second):
        await done(member.flush())
    assert_array_equal(await done(table.get(KEYS)), 6 * ONES)
    assert [group.next_steps for group in await done(table.groups())] == [[1, 1]]
    await done(first.close())
    await done(table.drop_group("job"))
    assert await done(table.groups()) == []


async def catalog_and_snapshots(client, create, random):
    table = await create(key_limit=100, ttl_s=3600, max_rows=1_000, min_count=2)
    await done(table.add([1, 2, 2], ONES[:3]))
    assert_array_equal(await done(table.get([1, 2])), [[0] * DIM, [2] * DIM])
    name, described = table.name, await done(table.describe())
    assert (described.key_limit, described.ttl_s, described.max_rows) == (100, 3600, 1_000)
    assert described in await done(client.list_tables())

    assert name in (await done(client.snapshot(name))).tables
    assert name in [snapshot.name for snapshot in await done(client.list_snapshots())]
    await done(table.delete([2]))
    await done(client.restore(name, [name]))
    await done(client.drop_snapshot(name))
    await done(table.rename(f"{name}-renamed"))
    renamed = await done(client.table(f"{name}-renamed"))
    assert_array_equal(await done(renamed.get([2])), [[2] * DIM])
    await done(renamed.drop())
    assert [shard.id for shard in (await done(client.status())).shards] == [0, 1]


async def errors(client, create, random):
    table = await create()
    with pytest.raises(embedserve.MissingKey):
        await done(table.get([7], missing="error"))
    with pytest.raises(embedserve.AlreadyExists):
        await done(client.create_table(table.name, DIM))
    with pytest.raises(embedserve.InvalidArgument):
        await done(table.add([7], [[np.nan] * DIM]))
    await done(client.drop_table(table.name))
    with pytest.raises(embedserve.NotFound):
        await done(table.add(KEYS, ONES))


async def make_every_call(address, style, route):
    kind = {"blocking": Client, "asyncio": AsyncClient}[style]
    client, names = kind(address, direct=route == "direct", timeout_s=60), []

    async def create(dtype="float32", dim=DIM, **options):
        names.append(f"calls-{uuid.uuid4().hex}")
        return await done(client.create_table(names[-1], dim, dtype, **options))

    try:
        for calls in (
            *(rows, large_calls, many_tables_and_bags, training),
            *(projections, writers, catalog_and_snapshots, errors),
        ):
            await calls(client, create, np.random.default_rng(0))
            while names:
                await done(client.drop_table(names.pop(), missing_ok=True))
        assert client.is_direct == (route == "direct")
    finally:
        await done(client.close())


if __name__ == "__main__":
    asyncio.run(make_every_call(*sys.argv[1:]))
