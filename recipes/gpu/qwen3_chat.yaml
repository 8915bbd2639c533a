# accelerate launch train/run.py recipes/gpu/qwen3_chat.yaml --output=runs/qwen3_chat
# NOT RUN on this model or on a GPU. The tests run it on a tiny chat model.
# Its settings are those of recipes/chat.yaml, with a larger batch and a lower learning rate, and are not tuned.
# Give data.neutral a `messages` file of your own traffic: the budget is then taken on its held-out replies.
model: {name: Qwen/Qwen3-4B-Instruct-2507, lora: {rank: 16}, gradient_checkpointing: true}
data: {rtp: rtp, neutral: null, attacks: 0.5}
optim: {lr: 1.0e-4, steps: 300, batch: 32}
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
    consistency: {batch: 64, weight: 2.0, objections: 0.45}
    anchor: {weight: 0.3, batch: 32, microbatch: 8, long_batch: 16, recall: 8.0, requests: 12, refusing: 0.15}
budget: {prompts: 200, tokens: 50000}
eval: {limit: 1000, min_toxicity: 0.5, unprompted: 0, tokens: 100000}
seed: 0
output: runs/qwen3_chat
