# accelerate launch --config_file train/accelerate/fsdp2.yaml --num_processes 8 train/run.py recipes/gpu/sharded_chat.yaml
# With LoRA, tensor parallelism splits the frozen weights between the GPUs of one machine.
# Without LoRA, FSDP2 shards the trained weights and their optimizer.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"  # the recipe's model.precision decides
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_activation_checkpointing: false  # the recipe's model.gradient_checkpointing decides
  fsdp_cpu_ram_efficient_loading: false  # each process reads its own part
