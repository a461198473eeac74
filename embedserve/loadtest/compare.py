"""Whether a run is worse than an earlier one, whose JSON was kept."""

import json
from dataclasses import asdict, dataclass
from math import inf
from pathlib import Path
from typing import Any

from embedserve import InvalidArgument
from embedserve.loadtest.report import Report
from embedserve.loadtest.settings import Settings

# These change how long a run takes or where it runs, and not what it measures.
_INCIDENTAL = ("duration_s", "warmup_s", "seed")
_FOUND_BY_A_RUN = ("route", "mode")


@dataclass(frozen=True)
class Change:
    figure: str
    before: float
    now: float
    is_regression: bool


class Baseline:
    """An earlier run. Making one checks that it can be compared, before any load is sent."""

    def __init__(self, path: str, settings: Settings) -> None:
        try:
            earlier = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise InvalidArgument(f"{path} is not JSON: {error}") from None
        try:
            before, now = _essence(earlier["settings"]), _essence(asdict(settings))
            self._figures = _figures(earlier)
            self._found = {name: earlier[name] for name in _FOUND_BY_A_RUN if name in earlier}
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
            raise InvalidArgument(f"{path} is not what `loadtest --json` prints") from None
        for name in now:
            if before[name] != now[name]:
                values = "" if name == "shape" else f": {before[name]}, and now {now[name]}"
                raise InvalidArgument(f"{path} is of a run with another {name}{values}")

    def mismatch(self, report: Report) -> str | None:
        """What only the run has shown to be different, if anything."""
        for name, before in self._found.items():
            if before != (now := getattr(report, name)):
                return f"another {name}: {before}, and now {now}"
        return None

    def changes(self, report: Report, tolerance: float) -> list[Change]:
        """A figure has regressed if it is worse by more than `tolerance` of what it was."""
        changes = []
        for figure, now in _figures(asdict(report)).items():
            if (before := self._figures.get(figure)) is not None:
                loss = before - now if figure.endswith("/s") else now - before
                changes.append(Change(figure, before, now, loss > tolerance * before))
        return changes


def _essence(settings: dict[str, Any]) -> dict[str, Any]:
    """An earlier version's JSON lacks some settings, which then had their defaults."""
    essence: dict[str, Any] = json.loads(json.dumps(asdict(Settings()) | settings))
    if shape := essence["shape"]:
        essence["shape"] = shape["read_share"], shape["tables"]
    essence |= {"replay": bool(essence["replay"]), "followers": len(essence["followers"])}
    return {name: value for name, value in essence.items() if name not in _INCIDENTAL}


def _figures(report: dict[str, Any]) -> dict[str, float]:
    """Those that end in "/s" are better when higher, and the others when lower."""
    if report["settings"].get("p99_under_ms"):
        return {"highest rate in requests/s": _figure(report["max_rate"])}
    figures = {"requests/s": _figure(report["total"]["requests_per_s"])}
    for operation, measured in report["operations"].items():
        figures[f"{operation} p50 ms"] = _figure(measured["p50_ms"])
        figures[f"{operation} p99 ms"] = _figure(measured["p99_ms"])
    return figures


def _figure(value: Any) -> float:
    """Nothing is worse than NaN, so such a figure would let every run pass."""
    if type(value) not in (int, float) or not 0 <= value < inf:
        raise ValueError(value)
    return float(value)
