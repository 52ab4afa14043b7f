"""What a check is given: a folder of its own, and a result that is on disk as soon as anything is added to it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from scripts.gpu_check.harness.results import Result, Results, write_whole

RESULT_FILE = "result.json"


@dataclass
class CheckContext:
    folder: Path
    """It is deleted when the check ends."""
    output: Path
    """The folder of results, which stays."""
    tiny: bool
    result: Result = field(default_factory=Result)
    messages: list[str] = field(default_factory=list)
    """What the trainer has said, apart from its warnings."""
    warnings: list[str] = field(default_factory=list)
    """The trainer's. Any that is left here at the end fails the check."""

    def note(self, figures: str, **values: Any) -> None:
        self.result.figures.append(figures)
        self.result.values |= values
        self.save()

    def expect(self, holds: object, what: str) -> None:
        """The check goes on either way, so that one sitting shows all that is wrong."""
        if not holds:
            self.fail(f"Expected {what}")

    def fail(self, fault: str) -> None:
        self.result.faults.append(fault)
        self.save()

    def aim(self, is_met: bool, what: str) -> None:
        """The aims for speed are an H100's. On any other card the figures stand without a verdict."""
        if not is_met and not self.tiny and "H100" in str(Results(self.output).machine):
            self.result.missed_aims.append(f"The aim is {what}")
            self.save()

    def earlier(self, check: str) -> dict[str, Any]:
        """The values that another check noted."""
        return Results(self.output).by_name.get(check, Result()).values

    def save(self) -> None:
        write_whole(self.folder / RESULT_FILE, json.dumps(asdict(self.result)))
