"""Makes docs/performance.md's tables and its plot from a benchmark's JSON.

python -m bench.report docs/performance.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from .results import number
from .rows import GROUPS
from .timing import LINK, OURS

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- python -m bench.report writes the rest. -->\n"
_HIGHER_IS_BETTER = ("GB/s", "trips/s", "calls/s")
_USUAL = "PyTorch, blocking"
_PLOTTED = {
    "Upload 1 GiB of NumPy": ("upload", "1 GiB"),
    "Upload BGR images as RGB": ("relayout", "BGR to RGB, up"),
    "256 tasks, 4 KiB round trips": ("tasks", "256 tasks"),
}


def _cell(figure: dict[str, Any]) -> str:
    cores = "" if figure["cores"] is None else f" ({figure['cores']:.1f} cores)"
    return f"{number(figure['value'])} {figure['unit']}{cores}"


def _peers_shown(figures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The link, our own variants, the best peer, the usual code, and all under a busy loop."""
    own = [each for each in figures if each["who"].startswith((OURS, LINK))]
    peers = sorted(
        (each for each in figures if each not in own),
        key=lambda each: -each["value"] if each["unit"] in _HIGHER_IS_BETTER else each["value"],
    )
    threaded = [each for each in peers if "to_thread" in each["who"]]
    usual = [each for each in peers if each["who"] == _USUAL] or threaded[:1]
    busy = [each for each in peers if "busy loop" in each["who"]]
    shown = [each for each in peers if each in peers[:1] + usual + busy or len(peers) <= 3]
    return [each for each in own + shown if each["who"] != OURS]


def _verdict(verdict: dict[str, Any], case: str) -> str:
    what = verdict["what"].removeprefix(f"{case}, ")
    sign = "≥" if verdict["bound"] == "at least" else "≤"
    text = f"{what}: {number(verdict['value'])} ({sign} {verdict['target']})"
    return text if verdict["met"] else f"**{text}, missed**"


def _lines(name: str, row: dict[str, Any]) -> list[str]:
    """A line for each case. A verdict goes with the case that it names, or else with the row."""
    cases = list(dict.fromkeys(figure["case"] for figure in row["figures"]))
    verdicts: dict[str, list[str]] = {case: [] for case in ("", *cases)}
    for each in row["verdicts"]:
        case = max(
            (case for case in cases if each["what"].startswith(f"{case}, ")), key=len, default=""
        )
        verdicts[case].append(_verdict(each, case))
    lines = [f"| **`{name}`**: {row['work']} | | | {'<br>'.join(verdicts[''])} |"]
    for case in cases:
        figures = [figure for figure in row["figures"] if figure["case"] == case]
        ours = [_cell(figure) for figure in figures if figure["who"] == OURS]
        others = [f"{figure['who']}: {_cell(figure)}" for figure in _peers_shown(figures)]
        lines.append(
            f"| {case} | {''.join(ours)} | {'<br>'.join(others)} | {'<br>'.join(verdicts[case])} |"
        )
    return lines


def tables(results: dict[str, Any]) -> str:
    machine = results["machine"]
    peers = ", ".join(f"{name} {version}" for name, version in machine["peers"].items())
    lines = [
        "",
        f"Measured on {machine['date']}: {machine['gpu']}, {machine['cores']} cores of "
        f"{machine['cpu']}, Python {machine['python']}, {peers}.",
    ]
    for title, rows in GROUPS.items():
        lines += [
            "",
            f"### {title}",
            "",
            "| Case | asyncuda | Beside it | Measured (target) |",
            "|---|---|---|---|",
        ]
        for name in (row.__name__ for row in rows if row.__name__ in results["rows"]):
            lines += _lines(name, results["rows"][name])
    return "\n".join([*lines, ""])


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.3), layout="constrained")
    for axes, (title, (name, case)) in zip(
        figure.subplots(1, len(_PLOTTED)), _PLOTTED.items(), strict=True
    ):
        best: dict[str, float] = {}
        for each in results["rows"][name]["figures"]:
            if each["case"] == case:
                who, unit = each["who"].replace(",", " ").split()[0], each["unit"]
                best[who] = max(best.get(who, 0), each["value"])
        colours = [{OURS: "#2a78d6", LINK: "#dddddd"}.get(who, "#8a8f98") for who in best]
        bars = axes.barh(list(best), list(best.values()), color=colours)
        axes.bar_label(bars, [number(value) for value in best.values()], padding=3)
        axes.set_title(f"{title}, {unit}", fontsize=10)
        axes.set(xticks=[], xlim=(0, 1.25 * max(best.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    results = json.loads(Path(sys.argv[1]).read_text())
    if results["machine"]["simulated"]:
        sys.exit("These results are from the simulator; run python -m bench on a GPU.")
    page = DOCS / "performance.md"
    page.write_text(page.read_text().partition(MARKER)[0] + MARKER + tables(results))
    plot(results, DOCS / "performance.svg")


if __name__ == "__main__":
    main()
