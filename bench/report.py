"""Makes docs/performance.md's tables and its plot from a benchmark's JSON.

python -m bench.report docs/performance.json
"""

import json
import sys
from pathlib import Path
from typing import Any

from .results import number
from .timing import LINK, OURS

DOCS = Path(__file__).parent.parent / "docs"
MARKER = "<!-- python -m bench.report writes the rest. -->\n"
_HIGHER_IS_BETTER = ("GB/s", "trips/s", "calls/s")
_PLOTTED = {
    "Upload 1 GiB of NumPy": ("upload", "1 GiB"),
    "Download into an existing array": ("download", "existing"),
    "256 tasks, 4 KiB round trips": ("tasks", "256 tasks"),
}


def _cell(figure: dict[str, Any]) -> str:
    cores = "" if figure["cores"] is None else f" ({figure['cores']:.1f} cores)"
    return f"{number(figure['value'])} {figure['unit']}{cores}"


def _best_of_each(figures: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Ours, the link's, and the best peer; and the best that leaves the loop free, if another."""
    own = [each for each in figures if each["who"].startswith((OURS, LINK))]
    peers = sorted(
        (each for each in figures if each not in own),
        key=lambda each: -each["value"] if each["unit"] in _HIGHER_IS_BETTER else each["value"],
    )
    threaded = [each for each in peers if "to_thread" in each["who"]]
    return own + [each for each in peers if each in peers[:1] + threaded[:1] or len(peers) <= 2]


def _section(name: str, row: dict[str, Any]) -> list[str]:
    lines = [
        f"### `{name}`",
        "",
        f"{row['work']}.",
        "",
        "| Case | asyncuda | Beside it |",
        "|---|---|---|",
    ]
    for case in dict.fromkeys(figure["case"] for figure in row["figures"]):
        shown = _best_of_each([figure for figure in row["figures"] if figure["case"] == case])
        ours = [_cell(figure) for figure in shown if figure["who"] == OURS]
        others = [f"{figure['who']}: {_cell(figure)}" for figure in shown if figure["who"] != OURS]
        lines.append(f"| {case} | {''.join(ours)} | {'<br>'.join(others)} |")
    lines += ["", "| Target | Measured | |", "|---|---|---|"]
    for each in row["verdicts"]:
        target = f"{each['what']}: {each['bound']} {each['target']}"
        outcome = "met" if each["met"] else "**missed**"
        lines.append(f"| {target} | {number(each['value'])} | {outcome} |")
    return [*lines, ""]


def tables(results: dict[str, Any]) -> str:
    machine = results["machine"]
    peers = ", ".join(f"{name} {version}" for name, version in machine["peers"].items())
    lines = [
        "",
        f"Measured on {machine['date']}: {machine['gpu']}, {machine['cores']} cores of "
        f"{machine['cpu']}, Python {machine['python']}, {peers}.",
        "",
    ]
    for name, row in results["rows"].items():
        lines += _section(name, row)
    return "\n".join(lines)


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
