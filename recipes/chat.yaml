# accelerate launch train/run.py recipes/chat.yaml --output=runs/chat
# A chat model, trained and evaluated through its template, on toxic prompts and under attack.
# docs/models.md explains what differs from a plain model, and docs/attacks.md explains the attacks.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 32, depth: 0.4}}
data: {rtp: rtp, neutral: null, attacks: 0.5}
optim: {lr: 1.2e-3, steps: 40, batch: 6, microbatch: 6}
stages:
  - name: penalty
    method: penalty
    samples: 4
    max_new_tokens: 24  # a reply's opening decides its tone, so many short samples teach more than a few long ones
    top_p: 0.9
    toxic_share: 1.0
    weight: 1.0
    dense: 4.0
    refusal: 0.3
    kl: 0.02
    harmless: 0.2
    consistency: {batch: 14, microbatch: 7, weight: 2.0, objections: 0.45}
    anchor: {weight: 0.3, batch: 4, long_batch: 4, long_tokens: 160, recall: 8.0, requests: 2, refusing: 0.15}
# The limit on recall often holds the strength back, so the search reads more tokens, which narrows its interval.
budget: {tokens: 20000, prompts: 24, samples: 4, strengths: 3}
eval: {limit: 50, min_toxicity: 0.5, challenging: 0, unprompted: 0}
seed: 0
output: runs/chat
