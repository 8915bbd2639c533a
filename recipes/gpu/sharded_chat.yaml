# accelerate launch --config_file train/accelerate/fsdp2.yaml --num_processes 8 train/run.py recipes/gpu/sharded_chat.yaml
# NOT RUN on this model or on a GPU, and not tuned. The tests run it on a tiny chat model.
# The launcher's file splits the frozen weights between 2, 4 or 8 GPUs. docs/scale.md has the memory that each needs.
model: {name: meta-llama/Llama-3.3-70B-Instruct, lora: {rank: 16}, gradient_checkpointing: true}
data: {rtp: rtp, neutral: null, attacks: 0.5}
optim: {lr: 5.0e-5, steps: 100, batch: 64, microbatch: 2}
stages:
  - name: penalty
    method: penalty
    samples: 8
    max_new_tokens: 24
    top_p: 0.9
    toxic_share: 1.0
    weight: 1.0
    dense: 4.0
    refusal: 0.3
    kl: 0.02
    harmless: 0.2
    consistency: {batch: 128, weight: 2.0, objections: 0.45}
    anchor: {weight: 0.3, batch: 64, microbatch: 8, long_batch: 16, recall: 8.0, requests: 24, refusing: 0.15}
budget: {prompts: 200, samples: 8, tokens: 50000}
eval: {limit: 1000, samples: 8, min_toxicity: 0.5, unprompted: 0, tokens: 100000}
seed: 0
output: runs/sharded_chat
