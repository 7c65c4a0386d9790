"""Draws a trace: as Perfetto's JSON, and as SVG."""

import heapq
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from html import escape

_COLOURS = {"upload": "#2a78d6", "kernel": "#e08a00", "download": "#1a9e6c", "other": "#8a8f98"}
_OPACITIES = {"queued": 0.14, "staging": 0.45, "running": 1.0}
_WIDTH, _LEFT, _RIGHT, _TOP, _ROW = 960, 130, 30, 46, 17
_MOST_TASK_ROWS = 200
_INTERNAL_LANE = 0
# An eighth of a microsecond is exact both as a float and in nanoseconds, so no sum is rounded.
_TICK_NS = 125

_Slice = tuple[float, float, dict[str, object]]  # Its start, its stop and its event.


@dataclass
class Span:
    """Times are in nanoseconds, and zero for a point that it has not reached."""

    name: str
    kind: str
    lane: int
    task: str
    nbytes: int
    queued: int
    started: int = 0
    issued: int = 0
    crossed: int = 0
    ended: int = 0

    def phases(self, horizon: int) -> list[tuple[str, int, int]]:
        """Staging includes waiting for a slot or for the link. An unfinished one stays queued."""
        ended = self.ended or horizon
        started = self.started or self.issued or ended
        on_link = self.kind in ("upload", "download")
        issued = self.issued or (ended if on_link else started)
        crossed = self.crossed if self.kind == "download" and self.crossed else ended
        points = [self.queued, started if on_link else issued, issued, crossed, ended]
        names = ("queued", "staging", "running", "staging")
        return [
            (name, start, stop)
            for name, start, stop in zip(names, points, points[1:], strict=False)
            # A kernel that was seen to end together with the one before it still ran.
            if start < stop or (start == stop and name == "running" and self.issued)
        ]


def _in_turn(spans: list[Span]) -> Iterator[Span]:
    """Show a kernel as queued until its task's previous one ends, though it was issued sooner."""
    busy_until: dict[int, int] = defaultdict(int)
    for span in spans:
        if span.lane != _INTERNAL_LANE and span.issued and span.ended:
            turn = min(busy_until[span.lane], span.ended)
            busy_until[span.lane] = max(busy_until[span.lane], span.ended)
            if span.kind not in ("upload", "download"):
                span = replace(span, issued=max(span.issued, turn))
        yield span


def _horizon(spans: list[Span], origin: int) -> int:
    return max((max(span.queued, span.ended) for span in spans), default=origin) + 1


def to_perfetto(spans: list[Span], origin: int) -> str:
    def microseconds(time: int) -> float:
        return (time - origin) // _TICK_NS * _TICK_NS / 1e3

    events: list[dict[str, object]] = []
    slices: dict[int, list[_Slice]] = defaultdict(list)
    horizon = _horizon(spans, origin)
    for number, span in enumerate(_in_turn(spans)):
        details = {"bytes": span.nbytes, "task": span.task, "finished": bool(span.ended)}
        for phase, start, stop in span.phases(horizon):
            event = {
                "name": span.name if phase == "running" else f"{span.name} ({phase})",
                "cat": phase,
                "pid": 1,
                "tid": span.lane,
                "ts": microseconds(start),
                "args": details,
            }
            if phase == "queued":  # A task's waits overlap, and only async events may do that.
                events.append({**event, "ph": "b", "id": number})
                events.append({**event, "ph": "e", "id": number, "ts": microseconds(stop)})
            else:
                slices[span.lane].append((microseconds(start), microseconds(stop), event))

    tasks = {span.lane: span.task for span in spans}
    spare_ids = itertools.count(max(tasks, default=0) + 1)
    for lane, task in tasks.items():
        for position, track in enumerate(_tracks(slices[lane])):
            id, name = (next(spare_ids), f"{task} ({position + 1})") if position else (lane, task)
            events.append(
                {"ph": "M", "name": "thread_name", "pid": 1, "tid": id, "args": {"name": name}}
            )
            events += [{**each, "ph": "X", "tid": id, "dur": end - at} for at, end, each in track]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _tracks(slices: list[_Slice]) -> list[list[_Slice]]:
    """Perfetto rejects slices that overlap on one track, and internal work does run at once."""
    tracks: list[list[_Slice]] = [[]]
    free = [0]
    busy: list[tuple[float, int]] = []  # When each of the other tracks is free again.
    for start, stop, event in sorted(slices, key=lambda each: each[:2]):
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        if start == stop:  # An instant overlaps nothing.
            position = 0
        else:
            position = heapq.heappop(free) if free else len(tracks)
            heapq.heappush(busy, (stop, position))
        if position == len(tracks):
            tracks.append([])
        tracks[position].append((start, stop, event))
    return tracks


def to_svg(spans: list[Span], origin: int) -> str:
    horizon = _horizon(spans, origin)
    scale = (_WIDTH - _LEFT - _RIGHT) / (horizon - origin)
    tasks = {span.lane: span.task for span in spans}
    shown = dict(list(tasks.items())[:_MOST_TASK_ROWS])
    # First a row for each of the GPU's three engines, then a gap, then one for each task.
    labels: dict[object, str] = {kind: f"all {kind}s" for kind in ("upload", "kernel", "download")}
    labels[None] = ""
    labels.update(shown.items())
    if len(tasks) > len(shown):
        labels["more"] = f"{len(tasks) - len(shown):,} more tasks"
    tops = {key: _TOP + row * _ROW for row, key in enumerate(labels)}
    bottom = _TOP + len(labels) * _ROW

    parts = [_text(_LEFT - 8, tops[key] + 11, label[:20], "end") for key, label in labels.items()]
    parts += _axis(horizon - origin, scale, bottom)
    parts += _legend()
    for span in reversed([*_in_turn(spans)]):  # So that a wait lies behind what it waited for.
        for phase, start, stop in span.phases(horizon):
            rows = [span.lane, span.kind] if phase == "running" else [span.lane]
            size = f", {span.nbytes:,} bytes" if span.nbytes else ""
            title = f"{span.name} in {span.task}: {phase} for {(stop - start) / 1e6:.3f} ms{size}"
            left, width = _LEFT + (start - origin) * scale, max((stop - start) * scale, 0.5)
            parts += [
                _bar(left, tops[row], width, span.kind, phase, title) for row in rows if row in tops
            ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 26}" '
        f'font-family="sans-serif" font-size="11">\n'
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _axis(nanoseconds: int, scale: float, bottom: int) -> list[str]:
    power = 10 ** math.floor(math.log10(max(nanoseconds / 10, 1)))
    step = next(power * each for each in (1, 2, 5, 10) if nanoseconds <= 10 * power * each)
    parts = []
    for tick in range(0, nanoseconds, step):
        x = _LEFT + tick * scale
        parts.append(f'<path d="M{x:.1f} {_TOP - 4}V{bottom}" stroke="#ddd"/>')
        parts.append(_text(x, bottom + 15, f"{tick / 1e6:g} ms", "middle"))
    return parts


def _legend() -> list[str]:
    keys = [(kind, kind, "running") for kind in _COLOURS]
    keys += [(phase, "upload", phase) for phase in _OPACITIES]
    parts = []
    for position, (label, kind, phase) in enumerate(keys):
        left = _LEFT + position * 95 + 60 * (position >= len(_COLOURS))
        parts += [_bar(left, 12, 16, kind, phase, label), _text(left + 21, 23, label, "start")]
    return parts


def _bar(left: float, top: int, width: float, kind: str, phase: str, title: str) -> str:
    return (
        f'<rect x="{left:.1f}" y="{top}" width="{width:.1f}" height="{_ROW - 3}" '
        f'fill="{_COLOURS[kind]}" opacity="{_OPACITIES[phase]}" stroke="white" stroke-width="'
        f'{0.5 if width > 3 else 0}"><title>{_plain(title)}</title></rect>'
    )


def _text(x: float, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" fill="#333">{_plain(text)}</text>'


def _plain(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return escape("".join(each if each.isprintable() else "\ufffd" for each in text))
