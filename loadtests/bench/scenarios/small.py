"""Small calls from one caller, where a call's fixed cost is all that counts."""

from loadtests.bench.bench import EMPTY, OURS, REDIS, Bench, Comparison
from loadtests.bench.ceiling import empty_lookups
from loadtests.bench.ours import Ours
from loadtests.bench.subject import Subject
from loadtests.bench.turns import latency
from loadtests.peers.redis_rows import RedisRows

FEW = 128
FEW_ROWS = f"lookup of {FEW} rows, median latency"
ONE_ROW = "lookup of one row, median latency"


def small(bench: Bench, ours: Subject[Ours], redis: Subject[RedisRows], empty: str) -> None:
    def look_up(title: str, rows: int) -> Comparison:
        with empty_lookups(empty, bench.loop, ours.store.table.definition) as ceiling:
            turns = {
                OURS: latency(ours.store.get, ours.reference.check),
                REDIS: latency(redis.store.get, redis.reference.check),
                **ceiling.latencies(),
            }
            return bench.compare(title, turns, rows=rows)

    look_up(FEW_ROWS, FEW).time_at_most(1.5, over=EMPTY)
    look_up(ONE_ROW, 1)
    rows = redis.store
    turns = {
        OURS: ours.push_latency(ours.store.table.add),
        f"{REDIS}, read-add-write": redis.push_latency(
            lambda keys, values: rows.read_add_write([keys], values)
        ),
        f"{REDIS}, Lua": redis.push_latency(
            lambda keys, values: rows.add_by_script([keys], values, window=1)
        ),
    }
    bench.compare("push of one row, median latency", turns, rows=1)
