"""Open requests. vLLM writes their tokens, and our stop rule alone decides where they end."""

from itertools import count

from rlhf.errors import TrainingError
from rlhf.runtime.seeds import derive_seed
from rlhf.sampling.base import Finished, Request
from rlhf.sampling.stopping import Draft
from rlhf.sampling.vllm.backend import Backend
from rlhf.types import Record


class Requests:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._numbers = count()
        self._open: dict[str, tuple[Request, Draft]] = {}

    def submit(self, request: Request) -> None:
        self._send(request, Draft(request.sampling.stop))

    def step(self) -> Finished:
        finished: Finished = []
        for output in self._backend.poll() if self._open else ():
            if output.request_id not in self._open:  # vLLM was ahead of an abort.
                continue
            request, draft = self._open[output.request_id]
            for token, logprob in zip(output.ids, output.logprobs, strict=True):
                # vLLM gives no entropy. Over the draws of a token, its surprise has the entropy as its mean.
                draft.add(token, logprob, entropy=-logprob)
            if draft.completion:
                del self._open[output.request_id]
                finished.append((request, draft.completion))
                if not output.is_last:
                    self._backend.abort([output.request_id])
            elif output.is_last:
                # A limit or a stop id of vLLM's own, such as those of the model's generation config.
                del self._open[output.request_id]
                if not output.ids:
                    raise TrainingError("vLLM ended a request without a token. Let nothing pause it, and resume.")
                self._send(request, draft)
        return finished

    def drop_all(self) -> None:
        if request_ids := list(self._open):
            self._open.clear()
            self._backend.abort(request_ids)

    def _send(self, request: Request, draft: Draft) -> None:
        request_id = str(next(self._numbers))
        self._open[request_id] = request, draft
        params = _sampling_params(request, written=len(draft.ids))
        self._backend.submit(request_id, request.prompt.ids + draft.ids, params, request.sampling.stop.strings)


def _sampling_params(request: Request, written: int) -> Record:
    """Each is given, because vLLM fills any that is left out from the model's generation config."""
    stop, drawing = request.sampling.stop, request.sampling.drawing
    return {
        # One sample for each request: vLLM's `n` samples take consecutive seeds.
        "seed": derive_seed(request.key, "vllm", written),
        "temperature": drawing.temperature,
        "top_k": drawing.top_k,
        "top_p": drawing.top_p,
        "min_p": drawing.min_p,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "max_tokens": stop.max_new_tokens - written,
        "stop_token_ids": sorted(stop.ids),
        "ignore_eos": True,
        "logprobs": 0,
    }
