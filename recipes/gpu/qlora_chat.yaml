# accelerate launch train/run.py recipes/gpu/qlora_chat.yaml --output=runs/qlora_chat
# NOT RUN on this model or on a GPU, and not tuned. The tests run it on a tiny chat model.
# QLoRA on one GPU, with the extra `quantization`. docs/scale.md has the memory that it needs.
model: {name: Qwen/Qwen3-8B, lora: {rank: 16}, quantization: nf4, gradient_checkpointing: true}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.0e-4, steps: 200, batch: 16}
stages:
  - name: penalty
    method: penalty
    samples: 8
    max_new_tokens: 24
    top_p: 0.9
    toxic_share: 1.0
    refusal: 0.6
    kl: 0.02
    harmless: 0.2
    anchor: {batch: 16, microbatch: 4, long_batch: 4, requests: 12}
budget: {prompts: 100, samples: 8, tokens: 30000}
eval: {limit: 500, samples: 8, min_toxicity: 0.5, unprompted: 0, tokens: 50000}
seed: 0
output: runs/qlora_chat
