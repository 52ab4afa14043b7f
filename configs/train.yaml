# Later entries win. Beneath them are the defaults in rlhf/config/schema/stages.py; above them, --config and the command line.
defaults:
  - algo: grpo
  - task: null
  - optional tuning: ${task}_${algo}
  - _self_
