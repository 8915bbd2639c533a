# accelerate launch --config_file train/accelerate/ddp.yaml --num_processes 4 train/run.py recipes/penalty.yaml
# A whole model on each GPU of one machine. The choice for LoRA.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"  # the recipe's model.precision decides
