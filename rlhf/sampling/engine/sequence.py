"""A request while the engine works on it."""

from rlhf.kernels.states import SCRATCH_SLOT
from rlhf.sampling.base import SamplingRequest
from rlhf.sampling.engine.block_manager import Before
from rlhf.sampling.stopping import PartialCompletion


class Sequence:
    def __init__(self, request: SamplingRequest) -> None:
        self.request = request
        self.output = PartialCompletion(request.sampling.stop)
        self.blocks: list[int] = []
        self.found_blocks = 0
        """How many of them were in the pool, full, when it started."""
        self.found_serial: Before = request.prompt.key
        """The serial number of the last of those."""
        self.slot = SCRATCH_SLOT
        """Where the state of a hybrid model's recurrent layers is."""
        self.row = 0
        """Where it stood in the latest batch."""

        # `advance` keeps these three, since they are read several times for each row of each burst.
        self.drawn = 0
        """The completion's length once the queued bursts have run."""
        self.remaining = request.sampling.stop.max_new_tokens
        self.position = len(request.prompt) - 1
        """Of the token to feed next. A prompt's last token is fed as the first step, so every step is alike."""

    def advance(self, steps: int) -> None:
        """The device has been told to take them."""
        self.drawn += steps
        self.remaining -= steps
        self.position += steps

    @property
    def unread(self) -> int:
        """Tokens that the device has been told to draw, and that the host has not yet seen."""
        return self.drawn - len(self.output.ids)

    @property
    def newest_token(self) -> int:
        return (self.output.ids or self.request.prompt.ids)[-1]

    def fed_tokens(self, start: int = 0) -> list[int]:
        """All that the host has seen but the newest: those whose keys and values belong in the blocks."""
        prompt = self.request.prompt.ids
        return (prompt[start:] + self.output.ids[max(start - len(prompt), 0) :])[:-1]
