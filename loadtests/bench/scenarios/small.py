"""Small calls from one caller, where a call's fixed cost is all that counts."""

from loadtests.bench.bench import OURS, REDIS, STOCK, Bench
from loadtests.bench.ours import Ours
from loadtests.bench.subject import Subject
from loadtests.bench.turns import latency
from loadtests.peers.redis_rows import RedisRows
from loadtests.peers.stock_grpc import stock_client

FEW = 128
FEW_ROWS = f"lookup of {FEW} rows, median latency"
ONE_ROW = "lookup of one row, median latency"
ONE_ROW_PUSH = "push of one row, median latency"


def small(bench: Bench, ours: Subject[Ours], redis: Subject[RedisRows]) -> None:
    with stock_client(ours.store.address, ours.store.table.name) as stock:
        lookups = {
            OURS: latency(ours.store.get, ours.reference.check),
            STOCK: latency(stock.get, ours.reference.check),
            REDIS: latency(redis.store.get, redis.reference.check),
        }
        bench.compare(FEW_ROWS, lookups, rows=FEW).speed_at_least(2, over=REDIS)
        bench.compare(ONE_ROW, lookups, rows=1).speed_at_least(0.5, over=REDIS)
        pushes = {
            OURS: ours.push_latency(ours.store.table.add),
            STOCK: ours.push_latency(stock.add),
            f"{REDIS}, read-add-write": redis.push_latency(
                lambda keys, values: redis.store.read_add_write([keys], values)
            ),
            f"{REDIS}, Lua": redis.push_latency(
                lambda keys, values: redis.store.add_by_script([keys], values, window=1)
            ),
        }
        bench.compare(ONE_ROW_PUSH, pushes, rows=1).speed_at_least(0.6, over=REDIS)
