"""`rlhf sft`: the mean negative log-likelihood of the assistant's tokens."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from rlhf.config.schema.stages import SftConfig
from rlhf.data.sft import Demonstration, SFTData
from rlhf.memory.plan import plan_supervised_memory
from rlhf.models.backbone import infer
from rlhf.models.lm_head import TokenLoss
from rlhf.models.loading.tokenizer import require_embeddings
from rlhf.models.packed.batching import Example, MicroBatch
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.training.objective import Logs
from rlhf.training.setup import make_trainable
from rlhf.training.supervised import SupervisedTraining, load_policy, read_data
from rlhf.types import ModelInput, UserObjects


class SftTraining(SupervisedTraining[Demonstration]):
    def __init__(self, config: SftConfig, objects: UserObjects, runtime: Runtime) -> None:
        data = read_data(SFTData, config, objects)
        plan_supervised_memory(config, runtime, data.longest, scorer=False)
        policy = load_policy(config.model, runtime)
        sequences = chain.from_iterable(chain(data.train, data.eval or ()))
        tokens = (one.ids + one.targets for one in sequences)
        require_embeddings(policy.model, data.tokenizer, tokens, "model.name")
        fingerprint = make_trainable(policy, config, runtime, data.longest)
        super().__init__(config, runtime, data, policy, fingerprint)
        self.state["stop_ids"] = data.stop_ids  # The exported model must stop where it was taught to.

    def step(self, step: int, phases: Phases) -> Logs:
        examples = _examples(self.next_batch())
        tokens = sum(len(example.targets) for example in examples)
        loss = TokenLoss(lambda logprobs, _entropy, _span: -logprobs.sum() / tokens)

        def metrics_of(module: nn.Module, part: MicroBatch) -> dict[str, Tensor]:
            return {"train/loss": module([examples[index] for index in part.indices], loss)[0]}

        with phases("update"):
            metrics = self.update(examples, metrics_of)
        speed = tokens / phases.seconds["time/update"]
        return metrics | {"train/tokens": tokens, "speed/trained_tokens_per_second": speed}, []

    def evaluate_on(self, rows: list[Demonstration]) -> Logs:
        logprobs = torch.cat(infer(self.model, _examples(rows), self.runtime))
        return {"eval/loss": -logprobs.double().mean().item()}, []


def _examples(demonstrations: Sequence[Demonstration]) -> list[Example]:
    return [
        Example(ModelInput(one.ids[: one.prompt_length]), one.ids[one.prompt_length :], one.read, one.targets)
        for demonstration in demonstrations
        for one in demonstration
    ]
