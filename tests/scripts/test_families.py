"""A dozen rows of docs/reference/families.md, made again. `make families` makes them all."""

import pytest

from scripts.families.__main__ import PAGE
from scripts.families.trial import try_family

pytestmark = pytest.mark.slow

SAMPLERS = {
    **dict.fromkeys(
        ["gemma4", "gpt_neox", "lfm2", "mistral3", "nemotron_h", "qwen3_5", "qwen3_moe", "smolvlm"], "engine"
    ),
    **dict.fromkeys(["bert", "gpt_oss", "llama4", "mamba2"], "plain"),
}


@pytest.mark.parametrize("family", SAMPLERS)
def test_a_family_trains_with_a_critic_and_with_lora_and_its_exports_load(family, tmp_path):
    result = try_family(family, tmp_path)
    assert (result.sampler, result.critic, result.lora) == (SAMPLERS[family], "yes", "yes"), result.note
    assert f"| `{family}` | {result.sampler} | yes | yes |" in PAGE.read_text(encoding="utf-8")
