# For training, not for fsdp-convert: FSDP2 on one node, saving shards that convert.
#   accelerate launch --config_file configs/accelerate-fsdp.yaml train.py
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8  # one for each GPU
mixed_precision: bf16  # the checkpoint holds fp32 master weights
fsdp_config:
  fsdp_version: 2
  fsdp_state_dict_type: SHARDED_STATE_DICT  # each rank saves its own shard, so nothing is gathered while training
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false  # with true, only the first rank of a node loads the base
  fsdp_offload_params: false
