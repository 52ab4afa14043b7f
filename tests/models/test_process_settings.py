"""What loading and compiling change in the process lasts only while they run."""

from concurrent.futures import ThreadPoolExecutor

import huggingface_hub.utils
import torch
from torch.fx.experimental import _config as shape_config

from rlhf.models.compiling import RECOMPILE_LIMIT, compile_layers
from rlhf.models.loading.source import quiet_transformers
from rlhf.models.packed.batching import Example
from rlhf.types import ModelInput
from tests.models.packed.test_fast_path import build
from tests.support import oracle


def compiler_settings():
    return torch._dynamo.config.recompile_limit, shape_config.use_duck_shape


def test_the_compiler_s_settings_hold_in_any_thread_and_only_during_a_call(monkeypatch):
    before, seen = compiler_settings(), set()

    def compile(forward, **_):
        return lambda *args, **kwargs: seen.add(compiler_settings()) or forward(*args, **kwargs)

    monkeypatch.setattr(torch, "compile", compile)
    policy, _ = oracle.prepared_policy(build("llama"))
    compile_layers(policy)
    examples = [Example.predicting(ModelInput([1, 2]), [3])]
    policy(examples)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(policy, examples).result()
    assert seen == {(RECOMPILE_LIMIT, False)}
    assert compiler_settings() == before != (RECOMPILE_LIMIT, False)


def test_the_hub_s_progress_bars_stay_off_for_a_caller_who_turned_them_off():
    with huggingface_hub.utils.disable_progress_bars():
        with quiet_transformers():
            pass
        assert huggingface_hub.utils.are_progress_bars_disabled()
