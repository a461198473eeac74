"""What the demo shows of a running server. Every claim that it prints has been checked."""

from dataclasses import replace

import torch
from rich.text import Text

from embedserve import Client, Internal, Table, Writer
from embedserve.cli.loadtest import check_verified, run_with_progress
from embedserve.cli.output import console
from embedserve.loadtest import Settings

_KEYS, _DIM, _BATCH, _BATCHES = 10_000, 64, 4096, 16
_LOAD = Settings(keys=200_000, dim=_DIM, batch=_BATCH, warmup_s=0.3, concurrency=2)
# Fast mode may add a key's values in another order than torch does.
_ROUNDING = 1e-4


class Tour:
    def __init__(self, direct: Client, gateway: Client, address: str) -> None:
        self._direct, self._gateway, self._address = direct, gateway, address
        self._out = console()
        random = torch.Generator().manual_seed(0)
        self._keys = torch.randint(_KEYS, (_BATCHES, _BATCH), generator=random)
        self._values = torch.randn(_BATCHES, _BATCH, _DIM, generator=random)
        self._expected = torch.zeros(_KEYS, _DIM)
        for keys, values in zip(self._keys, self._values, strict=True):
            self._expected.index_add_(0, keys, values)

    def give(self, load_s: float) -> None:
        for shard in self._direct.status().shards:
            where = f"{shard.device}, process {shard.pid}, behind {self._address}"
            self._check(shard.up, f"shard {shard.id} is up: {where}")
        self.compare_with_torch()
        self.repeat_deterministically()
        self.apply_load(load_s)

    def compare_with_torch(self) -> None:
        self._heading(f"Adding {self._keys.numel():,} rows onto {_KEYS:,} keys, in fast mode")
        table = self._direct.create_table("demo-fast", _DIM, deterministic=False)
        self._push_to(table)
        error = float((self._read(table) - self._expected).abs().max())
        self._check(
            error <= _ROUNDING, f"the rows match torch.index_add_ (largest difference {error:.1g})"
        )
        distinct = int(self._keys.ravel().bincount().count_nonzero())
        self._check(table.count() == distinct, f"{distinct:,} distinct keys made as many rows")

    def repeat_deterministically(self) -> None:
        self._heading("The same batches twice, in deterministic mode")
        first = self._direct.create_table("demo-first", _DIM, deterministic=True)
        self._push_to(first)
        second = self._gateway.create_table("demo-second", _DIM, deterministic=True)
        with second.writer() as writer:
            self._push_to(writer)
        digests = first.digest(), second.digest()
        self._out.print(f"     {digests[0]}  one by one, straight to the shards")
        self._out.print(f"     {digests[1]}  pipelined, through the gateway")
        self._check(digests[0] == digests[1], "one digest, twice")
        self._check(self._read(first).equal(self._expected), "the rows equal torch's, bit for bit")

    def apply_load(self, seconds: float) -> None:
        self._heading(f"Load: batches of {_BATCH:,} x {_DIM} float32, {seconds:g} s each way")
        for workload, window in (("push", 4), ("lookup", 1)):
            settings = replace(_LOAD, workload=workload, window=window, duration_s=seconds)
            report = run_with_progress(self._direct, settings)
            total = report.total
            self._out.print(
                f"     {workload:<6} {total.rows_per_s:>10,.0f} rows/s   p50 {total.p50_ms:.1f} ms"
                f"   p99 {total.p99_ms:.1f} ms   p99.9 {total.p999_ms:.1f} ms"
            )
            check_verified(report)
        self._passed(f"after each, all {_LOAD.keys:,} rows were exactly as sent")

    def _push_to(self, target: Table | Writer) -> None:
        for keys, values in zip(self._keys, self._values, strict=True):
            target.add(keys, values)

    def _read(self, table: Table) -> torch.Tensor:
        return torch.tensor(table.get(torch.arange(_KEYS)))

    def _heading(self, text: str) -> None:
        self._out.print(f"\n{text}", style="bold")

    def _check(self, holds: bool, claim: str) -> None:
        if not holds:
            raise Internal(f"this check of the demo failed: {claim}")
        self._passed(claim)

    def _passed(self, claim: str) -> None:
        self._out.print(Text.assemble(("  ok ", "green"), claim))
