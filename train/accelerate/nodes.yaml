# DDP over several machines, which must all see the output folder. On each of them, with its own RANK from 0:
# accelerate launch --config_file train/accelerate/nodes.yaml --machine_rank RANK --main_process_ip FIRST train/run.py recipes/penalty.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16  # over all machines
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the recipe's model.precision decides
