"""What a finished run hands back to Python."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rlhf.runs.history import read_run


@dataclass(frozen=True)
class Run:
    folder: Path

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """One dictionary for each step."""
        return read_run(self.folder).metrics

    @cached_property
    def model(self) -> Any:
        """The trained model, read from the folder when first asked for."""
        from transformers import AutoModelForCausalLM

        return self._load(AutoModelForCausalLM)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._load(AutoTokenizer)

    def _load(self, auto_class: Any) -> Any:
        trusted = read_run(self.folder).config["model"]["trust_remote_code"]
        return auto_class.from_pretrained(self.folder / "model", trust_remote_code=trusted)
