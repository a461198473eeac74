"""A load test from start to end: fill, warm up, measure, verify."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

from embedserve import Client, FailedPrecondition, InvalidArgument, tune_allocator
from embedserve.loadtest.generator import Generator
from embedserve.loadtest.latencies import Latencies
from embedserve.loadtest.processes import Generators, in_processes
from embedserve.loadtest.report import Report, Trial
from embedserve.loadtest.scratch import Advance, Scratch
from embedserve.loadtest.search import explanation, limit_of, search
from embedserve.loadtest.servers import Connect, Servers
from embedserve.loadtest.settings import Settings
from embedserve.loadtest.tables import Tables, open_tables
from embedserve.loadtest.workloads import workload_of

OnProgress: TypeAlias = Callable[[str, float], None]  # takes a phase, and the share of it done

# Followers are asked for their lag once per trial: late, but while the load is still on.
_LAG_AT_SHARE = 0.75
# An open loop that ends this much later than planned did not keep up.
_LATE = 1.05
_MANY_MISSED, _FEWEST_FOR_P99 = 0.05, 500


def run(
    client: Client,
    settings: Settings,
    on_progress: OnProgress = lambda *_: None,
    connect: Connect | None = None,
) -> Report:
    """`client` is of the primary. Followers and further processes need a way to `connect`."""
    workload_of(settings)
    if connect is None and (settings.followers or settings.processes > 1):
        raise InvalidArgument("followers and further processes need a way to connect")
    tune_allocator()
    status = client.status()
    with ExitStack() as stack:
        followers = {at: stack.enter_context(connect(at)) for at in settings.followers if connect}
        servers = Servers(client, followers)
        tables = open_tables(servers, settings, stack)
        _fill(servers, tables, on_progress)
        generator: Generator | Generators
        if connect and settings.processes > 1:
            generator = stack.enter_context(in_processes(settings, tables.loaded, connect))
        else:
            generator = Generator(settings, tables.loaded, client, list(followers.values()))
        if settings.warmup_s:
            generator.send(settings.warmup_s, settings.rate, partial(on_progress, "warming up"))
        trials = _Trials(generator, servers, settings, on_progress)
        max_rate, shown, limiting = _measure(trials, settings)
        differences = _verify(servers, tables, on_progress)
        return Report(
            settings=settings,
            shards=len(status.shards),
            route="direct" if trials.is_direct else "gateway",
            mode=client.table(tables.loaded[0].name).definition.mode,
            elapsed_s=shown.elapsed_s,
            unsent=shown.unsent,
            total=shown.total,
            operations=shown.operations,
            verified=not differences,
            differences=differences,
            server_version=status.version,
            scratch_rows=sum(scratch.row_count for scratch in tables.scratch.values()),
            max_rate=max_rate,
            limited_by=limit_of(limiting) if limiting else None,
            notes=tables.notes + _notes(settings, shown, limiting),
            shown=trials.done.index(shown),
            curve=trials.done,
        )


class _Trials:
    def __init__(
        self,
        generator: Generator | Generators,
        servers: Servers,
        settings: Settings,
        on_progress: OnProgress,
    ) -> None:
        self._generator, self._servers = generator, servers
        self._settings, self._on_progress = settings, on_progress
        self.done: list[Trial] = []
        self.is_direct = False

    def run(self, rate: float | None) -> Trial:
        settings, servers = self._settings, self._servers
        phase = f"at {rate:,g}/s" if rate and settings.p99_under_ms else "measuring"
        lags_s: dict[str, float | None] = {}

        def advance(share: float) -> None:
            if share >= _LAG_AT_SHARE and not lags_s:
                lags_s.update(servers.lags_s())
            self._on_progress(phase, share)

        before = servers.activities()
        parts = self._generator.send(settings.duration_s, rate, advance)
        server = servers.rates_since(before)
        latencies, elapsed_s = Latencies(), max(part.elapsed_s for part in parts)
        for part in parts:
            latencies.add(part.latencies)
        self.is_direct = all(part.is_direct for part in parts)
        trial = Trial(
            rate,
            elapsed_s,
            unsent=sum(part.unsent for part in parts),
            total=latencies.total(elapsed_s),
            operations=latencies.by_operation(elapsed_s),
            generator_cpu_share=max(part.cpu_share for part in parts),
            generator_starved_share=max(part.starved_share for part in parts),
            workers_busy_share=max(part.workers_busy_share for part in parts),
            server=server,
            lags_s=lags_s,
        )
        self.done.append(trial)
        return trial


def _measure(trials: _Trials, settings: Settings) -> tuple[float | None, Trial, Trial | None]:
    """The rate that a search finds, the trial to show, and the one in which something ran out."""
    if settings.p99_under_ms:
        found = search(trials.run, settings.p99_under_ms)
        return found.max_rate, found.shown, found.beyond
    trial = trials.run(settings.rate)
    kept_up = trial.rate and not trial.unsent and trial.elapsed_s < _LATE * settings.duration_s
    return None, trial, None if kept_up else trial


def _notes(settings: Settings, shown: Trial, limiting: Trial | None) -> list[str]:
    notes = [explanation(limiting)] if limiting else []
    if settings.p99_under_ms and shown.total.requests < _FEWEST_FOR_P99:
        notes.append(
            f"A trial had only {shown.total.requests} requests, which is too few for a steady p99. "
            "Raise --duration."
        )
    shape = settings.shape
    has_drawn_live_keys = shape and any(t.live for t in shape.tables) and not settings.replay
    if has_drawn_live_keys and shown.missed_share >= _MANY_MISSED:
        notes.append(
            f"{shown.missed_share:.0%} of the keys that were read had no row, and a miss does not "
            "cost what a row does. Keys are drawn from 0 to rows - 1; for others, use --replay."
        )
    return notes


def _fill(servers: Servers, tables: Tables, on_progress: OnProgress) -> None:
    for _, scratch, advance in _in_turn(tables, partial(on_progress, "filling")):
        scratch.fill(advance)
    if lacking := servers.await_copies([each.table.name for each in tables.scratch.values()]):
        raise FailedPrecondition(f"{lacking[0]}; it must follow the tables loadtest-*")


def _verify(servers: Servers, tables: Tables, on_progress: OnProgress) -> list[str]:
    differences = [
        f"{name}: {difference}" if name else difference
        for name, scratch, advance in _in_turn(tables, partial(on_progress, "verifying"))
        for difference in scratch.verify(advance)
    ]
    return differences + servers.await_copies([each.table.name for each in tables.scratch.values()])


def _in_turn(tables: Tables, advance: Advance) -> Iterator[tuple[str, Scratch, Advance]]:
    """Each scratch table, with an `Advance` that tells the share of all their rows."""
    total, before = sum(scratch.row_count for scratch in tables.scratch.values()), 0

    def advance_within(start: int, count: int, share: float) -> None:
        advance((start + share * count) / total)

    for name, scratch in tables.scratch.items():
        yield name, scratch, partial(advance_within, before, scratch.row_count)
        before += scratch.row_count
