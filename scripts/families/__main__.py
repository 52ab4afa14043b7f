"""Trains a tiny random model of every causal family in the installed transformers, and writes the table of families."""

import argparse
import gc
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from scripts.families.trial import Result, try_family

PAGE = Path(__file__).parents[2] / "docs/reference/families.md"
# transformers does not list these as causal models, but their text models are.
MULTIMODAL = ("idefics3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "smolvlm")
FAMILIES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MULTIMODAL})

INTRODUCTION = """\
# Model families

```sh
make families ARGS="qwen3 lfm2"    # tries some families; with no names it tries all, and writes this page
```

A family is the `model_type` in a model's `config.json`. Of the {count} in transformers {version},
**{trained} train**, {on_engine} of them on the engine. The others that train take the plain path, which is the same
maths but slower. [Models](../guides/models.md) says how to use them.

Each row is a tiny model with random weights, trained for two steps on a CPU in float32. Its sampler, its trainer and a
plain forward pass must agree to 0.001. *Critic* is PPO, and *LoRA* is a run with an adapter. Each run's model, and the
adapter from `rlhf export --adapter`, are loaded again by transformers and peft, and must give the trainer's
log-probabilities. A real checkpoint may have other settings than the family's defaults, so every run checks its own
model at the start.

| family | sampler | critic | LoRA | why not |
|---|---|---|---|---|
"""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m scripts.families", description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="only these, and the page is not written")
    args = parser.parse_args()
    if unknown := [family for family in args.families if family not in transformers.CONFIG_MAPPING]:
        parser.error(f"transformers {transformers.__version__} has no family {unknown[0]!r}.")
    torch.set_num_threads(1)  # Tiny models gain nothing from more.
    results = []
    for family in args.families or FAMILIES:
        gc.freeze()  # Every run ends with a collection, which would otherwise walk all that has been imported.
        with TemporaryDirectory() as folder:
            results.append(try_family(family, Path(folder)))
        print(_row(results[-1]), end="", flush=True)
    gc.unfreeze()  # Or Triton reports its frozen objects as leaks.
    if not args.families:
        PAGE.write_text(_page(results), encoding="utf-8")
    return 1 if any(result.has_failed for result in results) else 0


def _page(results: list[Result]) -> str:
    introduction = INTRODUCTION.format(
        count=len(results),
        version=transformers.__version__,
        trained=sum(result.trains for result in results),
        on_engine=sum(result.sampler == "engine" for result in results),
    )
    return introduction + "".join(map(_row, results))


def _row(result: Result) -> str:
    cells = [f"`{result.family}`", result.sampler, result.critic, result.lora, result.note.replace("|", "/")]
    return f"| {' | '.join(cells)} |\n"


if __name__ == "__main__":
    sys.exit(main())
