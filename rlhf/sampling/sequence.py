"""A request while the engine works on it."""

from rlhf.kernels.states import SCRATCH_SLOT
from rlhf.sampling.sampler import Request
from rlhf.sampling.stopping import Draft


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.draft = Draft(request.sampling.stop)
        self.pages: list[int] = []
        self.slot = SCRATCH_SLOT
        """Where the state of a hybrid model's recurrent layers is."""
        self.unread = 0
        """Tokens that the device has been told to draw, and that the host has not yet seen."""
        self.row = 0
        """Where it stood in the latest batch."""

    @property
    def drawn(self) -> int:
        """The completion's length once the queued bursts have run."""
        return len(self.draft.ids) + self.unread

    @property
    def remaining(self) -> int:
        return self.request.sampling.stop.max_new_tokens - self.drawn

    @property
    def position(self) -> int:
        """Of the token to feed next. A prompt's last token is fed as the first step, so every step is alike."""
        return len(self.request.prompt) - 1 + self.drawn

    @property
    def newest_token(self) -> int:
        return (self.draft.ids or self.request.prompt)[-1]

    def fed_tokens(self) -> list[int]:
        """All that the host has seen but the newest: those whose keys and values belong in the pages."""
        return (self.request.prompt + self.draft.ids)[:-1]
