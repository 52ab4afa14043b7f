"""The same file, loaded as each command does."""

from rlhf.config.schema.data import DataConfig, DemonstrationsConfig, PairsConfig, PreferencesConfig
from rlhf.data.preferences import DPOData
from rlhf.data.prompts import load_prompts
from rlhf.data.reward_model import RewardModelData
from rlhf.data.sft import SFTData


def prompts(path, tokenizer, max_tokens=2000, **keys):
    config = DataConfig(train=str(path), shuffle=False, **keys)
    return load_prompts(config, tokenizer, max_tokens=max_tokens, seed=0, template_kwargs={})


def demonstrations(path, tokenizer, max_tokens=2000, **keys):
    config = DemonstrationsConfig(train=str(path), shuffle=False, **keys)
    return SFTData(config, tokenizer, max_tokens=max_tokens, seed=0, template_kwargs={})


def pairs(path, tokenizer, max_tokens=2000, **keys):
    config = PairsConfig(train=str(path), shuffle=False, **keys)
    return RewardModelData(config, tokenizer, max_tokens=max_tokens, seed=0, template_kwargs={})


def preferences(path, tokenizer, max_tokens=2000, **keys):
    config = PreferencesConfig(train=str(path), shuffle=False, **keys)
    return DPOData(config, tokenizer, takes_labels=True, max_tokens=max_tokens, seed=0, template_kwargs={})


def trained_text(demonstration, tokenizer):
    return tokenizer.decode([token for sequence in demonstration for token in sequence.targets])


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}
