"""`rlhf sft`: the mean negative log-likelihood of the assistant's tokens."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor, nn

from rlhf.config.schema.stages import SftConfig
from rlhf.data.sft import Demonstration, SFTData
from rlhf.data.splits import EvalRows
from rlhf.memory.plan import plan_supervised_memory
from rlhf.models.backbone import infer
from rlhf.models.lm_head import TokenLoss
from rlhf.models.loading.source import Source
from rlhf.models.loading.tokenizer import load_tokenizer, require_embeddings
from rlhf.models.loading.weights import load_language_model, weights_fingerprint
from rlhf.models.packed.batching import Example, MicroBatch
from rlhf.models.policy import Policy
from rlhf.runtime.out_of_memory import Phases
from rlhf.runtime.runtime import Runtime
from rlhf.training.setup import make_trainable, weight_dtype
from rlhf.training.supervised import SupervisedTraining, token_limit
from rlhf.types import Metrics, ModelInput, Record


class SftTraining(SupervisedTraining[Demonstration]):
    def __init__(
        self, config: SftConfig, runtime: Runtime, rows: object = None, eval_rows: EvalRows | None = None
    ) -> None:
        source = Source.of(config.model)
        tokenizer = load_tokenizer(source, config.model.chat_template)
        data = SFTData(
            config.data,
            tokenizer,
            max_tokens=token_limit(config.model, config.data.max_tokens),
            seed=config.seed,
            template_kwargs=config.model.chat_template_kwargs,
            rows=rows,
            eval_rows=eval_rows,
        )
        plan_supervised_memory(config, runtime, data.longest, scorer=False)
        policy = Policy(load_language_model(source, weight_dtype(config.model, runtime), mapped=runtime.sharded))
        sequences = chain.from_iterable(chain(data.train, data.eval or ()))
        require_embeddings(policy.model, tokenizer, (one.ids + one.targets for one in sequences), source.key)
        fingerprint = weights_fingerprint(policy.model)
        make_trainable(policy, config.model, config.seed, runtime, data.longest)
        super().__init__(config, runtime, policy, fingerprint, data.train, data.eval)
        self.state["stop_ids"] = data.stop_ids  # The exported model must stop where it was taught to.
        self.state["tool_format"] = data.renderer.template.has_used_our_format

    def step(self, step: int, phases: Phases) -> tuple[Metrics, list[Record]]:
        examples = _examples(self.next_batch())
        tokens = sum(len(example.targets) for example in examples)
        loss = TokenLoss(lambda logprobs, _entropy, _span: -logprobs.sum() / tokens)

        def metrics_of(module: nn.Module, part: MicroBatch) -> dict[str, Tensor]:
            return {"train/loss": module([examples[index] for index in part.indices], loss)[0]}

        with phases("update"):
            metrics = self.update(examples, metrics_of)
        speed = tokens / phases.seconds["time/update"]
        return metrics | {"train/tokens": tokens, "speed/trained_tokens_per_second": speed}, []

    def evaluate_on(self, rows: list[Demonstration]) -> tuple[Metrics, list[Record]]:
        logprobs = torch.cat(infer(self.model, _examples(rows), self.runtime))
        return {"eval/loss": -logprobs.double().mean().item()}, []

    def prepare_to_save(self) -> None:
        pass


def _examples(demonstrations: Sequence[Demonstration]) -> list[Example]:
    return [
        Example(ModelInput(one.ids[: one.prompt_length]), one.ids[one.prompt_length :], one.read, one.targets)
        for demonstration in demonstrations
        for one in demonstration
    ]
