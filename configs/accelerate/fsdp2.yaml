# One machine, with weights, gradients and optimiser state sharded over its GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2 # docs/guides/scaling.md#accelerates-settings says which other settings are followed.
num_machines: 1
num_processes: 8
mixed_precision: "no" # train.precision decides, and is bf16 on a GPU that has it.
