"""A chart of latencies as inline SVG, on a logarithmic axis. The page's style gives its colours."""

from collections.abc import Iterator, Mapping, Sequence
from html import escape
from math import ceil, floor, log10

Points = Sequence[tuple[float, float]]  # (x, milliseconds)

_WIDTH, _HEIGHT = 860, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, _WIDTH - 24, 36, _HEIGHT - 50
_LEGEND_STEP = 150
_LEAST_MS = 0.001


def latency_chart(
    lines: Mapping[str, Points],
    x_title: str,
    x_ticks: Mapping[float, str],
    *,
    bound_ms: float | None = None,
    marked_x: float | None = None,
) -> str:
    """The x axis runs from the first tick to the last. `bound_ms` and `marked_x` get rules."""
    values = [ms for points in lines.values() for _, ms in points] + [bound_ms] * bool(bound_ms)
    logs = [log10(max(value or 0, _LEAST_MS)) for value in values]
    lowest = floor(min(logs))
    highest = max(ceil(max(logs)), lowest + 1)

    def across(x: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (x - min(x_ticks)) / (max(x_ticks) - min(x_ticks))

    def up(ms: float) -> float:
        share = (log10(max(ms, _LEAST_MS)) - lowest) / (highest - lowest)
        return _BOTTOM - (_BOTTOM - _TOP) * share

    parts = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x_title, "middle")]
    for ms in _y_ticks(lowest, highest):
        parts.append(_rule("grid", _LEFT, up(ms), _RIGHT, up(ms)))
        parts.append(_text(_LEFT - 8, up(ms) + 4, f"{ms:,g} ms", "end"))
    parts += [_text(across(x), _BOTTOM + 20, label, "middle") for x, label in x_ticks.items()]
    if bound_ms:
        parts.append(_rule("mark", _LEFT, up(bound_ms), _RIGHT, up(bound_ms)))
        parts.append(_text(_LEFT + 6, up(bound_ms) - 6, f"the bound, {bound_ms:g} ms"))
    if marked_x:
        parts.append(_rule("mark", across(marked_x), _TOP, across(marked_x), _BOTTOM))
        parts.append(_text(across(marked_x) - 6, _TOP + 14, f"{marked_x:,g}", "end"))
    for number, (name, points) in enumerate(lines.items()):
        left, places = _LEFT + number * _LEGEND_STEP, [(across(x), up(ms), ms) for x, ms in points]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y, _ in places)
        parts += [_text(left + 26, 16, name), f'<g class="line line{number}">']
        parts += [_rule("key", left, 12, left + 20, 12), f'<polyline points="{path}"/>']
        for x, y, ms in places:
            tip = f"<title>{escape(name)}: {ms:,.2f} ms</title>"
            parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5">{tip}</circle>')
        parts.append("</g>")
    label = f'role="img" aria-label="Latency by {escape(x_title)}"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {label}>{"".join(parts)}</svg>'


def ticks_up_to(highest: float) -> dict[float, str]:
    """From 0, in round steps."""
    unit = 10.0 ** floor(log10(highest / 4))
    step = next(unit * times for times in (1, 2, 5, 10) if highest / (unit * times) <= 8)
    return {n * step: f"{n * step:,g}" for n in range(ceil(highest / step) + 1)}


def _y_ticks(lowest: int, highest: int) -> Iterator[float]:
    for power in range(lowest, highest):
        yield from (times * 10.0**power for times in ((1, 2, 5) if highest - lowest < 4 else (1,)))
    yield 10.0**highest


def _rule(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
