"""The driver that runs any training, and the objectives that it runs: `train`, `sft`, `rm` and `dpo`."""
