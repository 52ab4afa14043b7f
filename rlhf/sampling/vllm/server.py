"""A running `vllm serve`. Weights reach it as files, which the main process writes."""

from collections.abc import Sequence
from concurrent.futures import Future
from http import HTTPStatus
from queue import Empty, SimpleQueue

import httpx
from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_fixed

from rlhf.config.schema.rollout import VllmConfig
from rlhf.errors import TrainingError, UserError
from rlhf.models.policy import Policy
from rlhf.sampling.vllm.backend import Output, Update
from rlhf.sampling.vllm.client import Client, Refusal
from rlhf.sampling.vllm.server_info import read_settings
from rlhf.sampling.vllm.weights import WeightsFolder
from rlhf.types import Record

MOST_STOP_STRINGS = 4
"""vLLM refuses more. A completion that runs past another is cut afterwards."""
POLL_SECONDS = 0.02
RESET_ATTEMPTS, RESET_PAUSE = 20, 0.25


class Server:
    is_asleep = False

    def __init__(self, config: VllmConfig, policy: Policy, is_main: bool) -> None:
        assert config.url
        self._client = Client(config.url, config.timeout, config.concurrency)
        self.settings = read_settings(self._client, policy)
        self._folder = WeightsFolder(config.weights_dir) if is_main else None
        self._version: str | None = None
        self._adapter_name: str | None = None
        self._open: dict[str, Future[httpx.Response]] = {}
        self._answered: SimpleQueue[str] = SimpleQueue()

    def load(self, update: Update) -> None:
        if self._folder:
            self._require_our_version()
            # First, so that another run on this server notices before it has sampled from our weights.
            self._client.call("/update_weight_version", {"new_version": update.version})
            if update.weights:
                with self._folder.holding(update.weights) as path:
                    self._read_files("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            if update.adapter:
                if self._adapter_name:
                    self._client.call("/v1/unload_lora_adapter", {"lora_name": self._adapter_name})
                path = self._folder.write_adapter(update.adapter)
                self._read_files("/v1/load_lora_adapter", {"lora_name": update.version, "lora_path": path})
            self._reset_prefix_cache()
        self._version = update.version
        self._adapter_name = update.version if update.adapter else None

    def submit(self, request_id: str, prompt: list[int], params: Record, stop_strings: Sequence[str]) -> None:
        stops = {"stop": stop_strings[:MOST_STOP_STRINGS], "skip_special_tokens": False}
        body = {"model": self._adapter_name, "prompt": prompt, "return_token_ids": True, **params, **stops}
        body["watermarking"] = False  # A server that is set up for it would draw other tokens than the policy does.
        answered = self._answered
        self._open[request_id] = self._client.start("/v1/completions", body)
        self._open[request_id].add_done_callback(lambda _: answered.put(request_id))

    def poll(self) -> list[Output]:
        try:
            request_id = self._answered.get(timeout=POLL_SECONDS)
        except Empty:
            return []
        if request_id not in self._open:  # It was aborted.
            return []
        try:
            choice = self._open.pop(request_id).result().json()["choices"][0]
        except Refusal as refusal:
            if refusal.status == HTTPStatus.BAD_REQUEST:
                raise UserError(f"{refusal} If a length is at fault, raise the server's --max-model-len.") from None
            raise
        if not self._open:
            self._require_our_version()
        return [Output(request_id, choice["token_ids"], choice["logprobs"]["token_logprobs"], is_last=True)]

    def abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            if future := self._open.pop(request_id, None):
                future.cancel()

    def prompt_logprobs(self, ids: list[int]) -> list[float]:
        body = {"model": self._adapter_name, "prompt": ids, "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0}
        by_position = self._client.call("/v1/completions", body).json()["choices"][0]["prompt_logprobs"]
        return [found[str(token)]["logprob"] for token, found in zip(ids[1:], by_position[1:], strict=True)]

    def sleep(self) -> None:
        """It has devices of its own."""

    def _require_our_version(self) -> None:
        if self._version and self._client.call("/weight_info").json()["weight_version"] != self._version:
            raise TrainingError(
                f"{self._client.name} no longer has this run's weights. It was restarted, or another command uses it. "
                "Give each run a server of its own, and go on with `rlhf resume` on the run's folder."
            )

    def _read_files(self, route: str, body: Record) -> None:
        assert self._folder
        try:
            self._client.call(route, body)
        except Refusal as refusal:
            raise UserError(
                f"{self._client.name} could not load the weights in {self._folder.path}: {refusal.reason} "
                "If it runs on another machine or in a container, set rollout.vllm.weights_dir to a folder that both "
                "see under the same path. It must also serve model.name. Restart it before you try again."
            ) from None

    def _reset_prefix_cache(self) -> None:
        """It fails while any request runs, and one that was just aborted may take a moment to go."""

        def give_up(_: object) -> None:
            raise TrainingError(
                f"{self._client.name} cannot empty its prefix cache, because it is running someone else's requests. "
                "Let nothing else use it, and go on with `rlhf resume` on the run's folder."
            )

        retrying = Retrying(
            retry=retry_if_result(lambda response: not response.json()["success"]),
            stop=stop_after_attempt(RESET_ATTEMPTS),
            wait=wait_fixed(RESET_PAUSE),
            retry_error_callback=give_up,
        )
        retrying(self._client.call, "/reset_prefix_cache", {})
