"""The variables here are those that Accelerate's own launcher makes of each flag."""

import os

import pytest
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils.launch import prepare_multi_gpu_env

from rlhf.config.schema.train import ComputeConfig
from rlhf.errors import UserError
from rlhf.runtime.distributed import launcher
from rlhf.runtime.runtime import Runtime
from tests.support.launch import ROOT
from tests.support.small_runs import train

FOLLOWED = {"ACCELERATE_USE_FSDP", "ACCELERATE_USE_PARALLELISM_CONFIG", "FSDP_ACTIVATION_CHECKPOINTING"}
# They pick between ways to the same thing, or belong to a setting that is refused.
WITHOUT_BEARING = """
    ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION FSDP_VERSION FSDP_FORWARD_PREFETCH FSDP_USE_ORIG_PARAMS
    FSDP_CPU_RAM_EFFICIENT_LOADING FSDP_SYNC_MODULE_STATES FSDP_MIN_NUM_PARAMS
    PARALLELISM_CONFIG_CP_BACKEND PARALLELISM_CONFIG_SP_BACKEND
"""


@pytest.fixture
def launch(monkeypatch):
    def set_variables(flags):
        config = ["--config_file", str(ROOT / "configs/accelerate/fsdp2.yaml"), "--main_process_port", "0"]
        arguments, *_ = _validate_launch_command(launch_command_parser().parse_args([*config, *flags.split(), "a.py"]))
        arguments.use_parallelism_config = True
        passed = {name: value for name, value in prepare_multi_gpu_env(arguments).items() if name not in os.environ}
        for name, value in passed.items():
            monkeypatch.setenv(name, value)
        return set(passed) - {"OMP_NUM_THREADS"}

    return set_variables


def test_every_variable_that_the_launcher_passes_is_known(launch):
    checked = {*launcher.SETTINGS, *launcher.FSDP_SETTINGS, *launcher.COMPILER_SETTINGS}
    known = checked | FOLLOWED | {"PARALLELISM_CONFIG_DP_SHARD_SIZE", *WITHOUT_BEARING.split()}
    assert launch("--fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP --fsdp_transformer_layer_cls_to_wrap ALayer") <= known
    runtime = Runtime(ComputeConfig())
    assert launcher.asks_to_shard() and not runtime.compiles(None) and runtime.checkpoints(None) is None


@pytest.mark.parametrize(
    "flags",
    [
        "--fsdp_offload_params true",
        "--fsdp_sharding_strategy HYBRID_SHARD",
        "--fsdp_reshard_after_forward false",
        "--fsdp_auto_wrap_policy SIZE_BASED_WRAP",
        "--parallelism_config_tp_size 2",
        "--parallelism_config_dp_replicate_size 2",
        "--parallelism_config_dp_shard_size 3",
        "--dynamo_backend cudagraphs",
        "--dynamo_mode max-autotune --dynamo_backend inductor",
    ],
)
def test_what_the_trainer_cannot_do_is_refused_by_name(launch, flags):
    launch(flags)
    with pytest.raises(UserError, match=flags.split()[0].removeprefix("--")):
        Runtime(ComputeConfig())


def test_so_is_fp8(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp8")
    with pytest.raises(UserError, match="mixed_precision: fp8"):
        Runtime(ComputeConfig())


def test_compiling_and_whole_copies_are_followed_unless_a_key_says_otherwise(launch):
    launch("--dynamo_backend inductor --fsdp_sharding_strategy NO_SHARD")
    runtime = Runtime(ComputeConfig())
    assert runtime.compiles(None) and not runtime.compiles(False) and not launcher.asks_to_shard()


def test_activation_checkpointing_is_followed(launch, tiny_llama, tmp_path, monkeypatch, no_report):
    launch("--fsdp_activation_checkpointing true")
    checkpointed = []
    monkeypatch.setattr("rlhf.training.setup.checkpoint_layers", checkpointed.append)
    train(tiny_llama, tmp_path, train__steps=1)
    assert [type(layers[0]).__name__ for layers in checkpointed] == ["LlamaDecoderLayer"]
