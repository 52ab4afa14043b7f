"""The GRPO steps that are timed."""

from dataclasses import dataclass, replace

from scripts.gpu_check.harness.context import CheckContext
from scripts.gpu_check.models import save_model
from scripts.gpu_check.runs import base_settings, random_prompts

KL_COEF = 0.04


@dataclass(frozen=True)
class Workload:
    shape: str
    prompts: int
    max_new_tokens: int
    steps: int = 5
    """The last is the one that counts. The first compiles, and the allocator takes a few more to settle."""
    lora_rank: int = 0
    group_size: int = 8
    longest_prompt: int = 128

    def sized_for(self, check: CheckContext) -> "Workload":
        if not check.tiny:
            return self
        return replace(self, prompts=4, max_new_tokens=9, steps=2, group_size=2, longest_prompt=4)

    def save_model(self, check: CheckContext) -> str:
        """Most completions are short, and about one in twenty reaches the limit."""
        return save_model(check, self.shape, mean_length=self.max_new_tokens // 3)

    def texts(self) -> list[str]:
        return random_prompts(self.prompts, self.longest_prompt)

    def settings(self, check: CheckContext) -> list[str]:
        return [
            *base_settings(check, self.save_model(check), self.texts()),
            f"rollout.group_size={self.group_size}",
            f"rollout.max_new_tokens={self.max_new_tokens}",
            f"model.lora.rank={self.lora_rank}",
            f"algo.kl.coef={KL_COEF}",
            "reward.length.weight=0",  # This only writes each completion's length into the run's files.
        ]


WORKLOADS = {
    "0.5B": Workload("0.5B", 64, 1024),
    "1.7B": Workload("1.7B", 32, 2048),
    "8B-LoRA": Workload("8B", 16, 1024, steps=4, lora_rank=16),
    "0.5B-8k": Workload("0.5B", 16, 8192, steps=3),
    "8B-LoRA-8k": Workload("8B", 8, 8192, steps=2, lora_rank=16),
}
