"""How a call of users' code, or of a server, went wrong."""

import traceback
from dataclasses import dataclass
from pathlib import Path

MAX_SUMMARY_CHARS = 500

_PACKAGE = Path(__file__).parents[1]
_CALLERS = {_PACKAGE / "workers", _PACKAGE / "rewards", _PACKAGE / "envs"}


@dataclass(frozen=True)
class Failure:
    kind: str
    """Failures of one kind are reported once."""
    summary: str
    """Completes the sentence "The function ...", such as "raised KeyError: 'x'"."""
    trace: str = ""
    blameless: bool = False
    """The completion did not cause it, as in an outage."""
    message: str = ""
    """What the model reads, if it was a tool that failed."""
    place: str = ""
    """The file and line that raised."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, Failed):
            return error.failure
        name = type(error).__name__
        try:
            text = str(error)
        except Exception:
            text = ""
        frames = error.__traceback__
        while frames and _is_ours(frames.tb_frame.f_code.co_filename):  # The trace starts in the user's code.
            frames = frames.tb_next
        theirs = [frame for frame in traceback.extract_tb(frames) if not _is_ours(frame.filename)]
        sentences = [f"raised {name}: {text[:MAX_SUMMARY_CHARS]}", *getattr(error, "__notes__", [])]
        return cls(
            kind=f"raised {name}",
            summary=". ".join(sentences),
            trace="".join(traceback.format_exception(type(error), error, frames)),
            message=(text or name) if isinstance(error, Exception) else f"{name}: {text}",
            place=f"{theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else "",
        )

    @classmethod
    def timeout(cls, seconds: float) -> "Failure":
        summary = f"ran past its timeout of {seconds:g} s"
        return cls("timeout", summary, message=f"No answer within {seconds:g} seconds.")

    def __str__(self) -> str:
        return f"{self.summary} ({self.place})" if self.place else self.summary


class Failed(Exception):
    """Carries a Failure up the stack."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


def _is_ours(file: str) -> bool:
    return Path(file).parent in _CALLERS
