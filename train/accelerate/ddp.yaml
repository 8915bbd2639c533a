# accelerate launch --config_file train/accelerate/ddp.yaml --num_processes 4 train/run.py recipes/penalty.yaml
# Each GPU of one machine holds a whole copy of the model. This is the usual choice for LoRA.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no"  # the recipe's model.precision decides
