"""The sizes past which a config is refused at once, where it would otherwise run silently for hours.

They are far above any real run. docs/guides/configuration.md states them.
"""

from rlhf.errors import UserError

MAX_FILE_BYTES = 5_000_000
MAX_FILE_VALUES = 200_000
MAX_NESTING = 100
MAX_INTERPOLATIONS = 200
MAX_INTERPOLATED_CHARACTERS = 100_000
MAX_RUNS = 10_000
MAX_STEP_COMPLETIONS = 2**20
MAX_EVAL_SAMPLES = 2**16
MAX_STEP_EPOCHS = 10_000
MAX_LAG = 128
MAX_FRUITLESS_REFILLS = 100
MAX_LORA_RANK = 2**16


def require_at_most(key: str, value: int, limit: int) -> None:
    if value > limit:
        raise UserError(f"{key}={value} is over its limit of {limit:,}. Lower it.")


def check_evaluation_size(prompts: int, samples: int) -> None:
    if prompts * samples > MAX_STEP_COMPLETIONS:
        raise UserError(
            f"eval.samples={samples} for each of {prompts:,} prompts makes {prompts * samples:,} completions in one "
            f"evaluation, and the limit is {MAX_STEP_COMPLETIONS:,}. Lower eval.samples or eval.max_prompts."
        )


def check_number_of_runs(runs: int, what: str) -> None:
    if runs > MAX_RUNS:
        raise UserError(f"{what} would start more than {MAX_RUNS:,} runs, which is the limit. Ask for fewer.")
