"""The hashes of the prompts that a run trains on. `rlhf eval` reads them, so the data need not be at hand."""

from collections.abc import Iterable

from rlhf.data.splits import KEY, TrainedPrompts
from rlhf.errors import UserError
from rlhf.runs import atomic
from rlhf.runs.folder import RunFolder


def record_trained_prompts(run: RunFolder, prompts: TrainedPrompts) -> None:
    """A fork's are added to its parent's."""
    every = TrainedPrompts.from_bytes(_stored(run) + prompts.keys.tobytes())
    atomic.write_text(run.trained_prompts_file, every.keys.tobytes().hex("\n", KEY.itemsize))


def read_trained_prompts(runs: Iterable[RunFolder]) -> TrainedPrompts:
    return TrainedPrompts.from_bytes(b"".join(map(_stored, runs)))


def _stored(run: RunFolder) -> bytes:
    file = run.trained_prompts_file
    try:
        return bytes.fromhex(file.read_text(encoding="ascii")) if file.exists() else b""
    except ValueError:
        raise UserError(f"{file} is damaged. Delete it, and the run's data.train is read instead.") from None
