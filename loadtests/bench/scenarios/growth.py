"""What ten times the keys cost a call. It is shown, and has no target."""

from collections.abc import Callable
from functools import partial

from loadtests.bench.bench import DISTRIBUTIONS, ROWS, Bench, Comparison
from loadtests.bench.ours import Ours, connected, in_memory
from loadtests.bench.race import race
from loadtests.bench.scenarios.bulk import LOOKUP, PIPELINED_LOOKUP, PUSH, shared_lookups
from loadtests.bench.subject import Subject
from loadtests.bench.turns import Turn, one_at_a_time

_NARROW_DIM, _GROWTH = 16, 10

# By title, what gives a table's turns under a side's name.
_CALLS: dict[str, Callable[[Subject[Ours], str], dict[str, Turn]]] = {
    PUSH: lambda ours, name: {name: ours.pushing(ours.store.add_all)},
    LOOKUP: lambda ours, name: {name: ours.reading(one_at_a_time(ours.store.get))},
    PIPELINED_LOOKUP: shared_lookups,
}


def growth(bench: Bench) -> None:
    counts = {f"{n / 1e6:g} million keys": n for n in (_GROWTH * bench.size.keys, bench.size.keys)}
    large, small = counts

    def on_own_keys(turn: Turn, key_count: int) -> Callable[[str], float]:
        shape = (bench.size.batches, ROWS)
        return lambda keys: turn(DISTRIBUTIONS[keys](bench.random, key_count, shape))

    with (
        in_memory() as server,
        connected(server.address, bench.loop, "large", _NARROW_DIM) as large_store,
        connected(server.address, bench.loop, "small", _NARROW_DIM) as small_store,
    ):
        stores = {large: large_store, small: small_store}
        tables = {name: Subject(stores[name], counts[name], _NARROW_DIM) for name in counts}
        for title, turns in _CALLS.items():
            sides = {
                side: on_own_keys(turn, counts[name])
                for name, table in tables.items()
                for side, turn in turns(table, name).items()
            }
            rounds = {k: race(sides, partial(str, k), bench.size.rounds) for k in DISTRIBUTIONS}
            Comparison(bench.report, f"{title}, dim {_NARROW_DIM}", rounds).show(ROWS)
