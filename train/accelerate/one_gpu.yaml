# accelerate launch --config_file train/accelerate/one_gpu.yaml train/run.py recipes/penalty.yaml
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"  # the recipe's model.precision decides
