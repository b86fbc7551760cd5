"""What a verification has found."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Verdict = Literal["ok", "warning", "FAILED", "left out"]


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    text: str

    def __str__(self) -> str:
        return f"{self.verdict:<9} {self.subject:<12} {self.text}"


@dataclass
class Findings:
    """`show` gets each finding as it is made, since a large model takes minutes."""

    show: Callable[[Finding], None] | None = None
    all: list[Finding] = field(default_factory=list)

    def add(self, verdict: Verdict, subject: str, text: str) -> None:
        self.all.append(finding := Finding(verdict, subject, text))
        if self.show:
            self.show(finding)

    def judge(self, subject: str, problem: str | None, otherwise: str) -> bool:
        """Note a failure if there is a problem, and tell whether there is none."""
        self.add("FAILED" if problem else "ok", subject, problem or otherwise)
        return not problem

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.all if finding.verdict == "FAILED"]
