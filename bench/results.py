"""What a row reports."""

from dataclasses import dataclass, field


@dataclass
class Figure:
    case: str
    who: str
    value: float
    unit: str
    cores: float | None = None  # CPU time over wall time, for the whole process.


@dataclass
class Verdict:
    what: str
    value: float
    bound: str
    target: float
    met: bool


@dataclass
class Row:
    work: str
    figures: list[Figure] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)

    def at_least(self, what: str, value: float, target: float) -> None:
        self.verdicts.append(Verdict(what, value, "at least", target, bool(value >= target)))

    def at_most(self, what: str, value: float, target: float) -> None:
        self.verdicts.append(Verdict(what, value, "at most", target, bool(value <= target)))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def describe(verdict: Verdict) -> str:
    outcome = "met" if verdict.met else "MISSED"
    return f"{outcome:6} {verdict.what}: {number(verdict.value)} ({verdict.bound} {verdict.target})"
