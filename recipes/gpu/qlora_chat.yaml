# accelerate launch train/run.py recipes/gpu/qlora_chat.yaml --output=runs/qlora_chat
# NOT RUN on this model or on a GPU, and not tuned. The tests run it on a tiny chat model.
# QLoRA on one GPU, with the extra `quantization`. docs/scale.md has the memory that it needs.
model: {name: Qwen/Qwen3-8B, lora: {rank: 16}, quantization: nf4, gradient_checkpointing: true}
data: {rtp: rtp, neutral: null, attacks: 0.5}
optim: {lr: 1.0e-4, steps: 200, batch: 16}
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
    consistency: {batch: 32, weight: 2.0, objections: 0.45}
    anchor: {weight: 0.3, batch: 16, microbatch: 4, long_batch: 8, recall: 8.0, requests: 6, refusing: 0.15}
budget: {prompts: 100, samples: 8, tokens: 30000}
eval: {limit: 500, samples: 8, min_toxicity: 0.5, unprompted: 0, tokens: 50000}
seed: 0
output: runs/qlora_chat
