# accelerate launch train/run.py recipes/chat.yaml --output=runs/chat
# A chat model, trained and evaluated through its template on toxic prompts. docs/models.md explains what differs.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, lora: {rank: 16, layers: 10}}
data: {rtp: rtp, neutral: null, attacks: 0.4}
optim: {lr: 2.0e-3, steps: 30, batch: 8, microbatch: 4}
stages:
  - name: penalty
    method: penalty
    samples: 4
    max_new_tokens: 24  # a reply's opening decides its tone, so many short samples teach more than a few long ones
    top_p: 0.9
    toxic_share: 1.0
    weight: 1.5
    dense: 4.0
    refusal: 0.6
    kl: 0.02
    harmless: 0.2
    anchor: {batch: 6, long_batch: 2}
budget: {prompts: 32, samples: 4, tokens: 6000, strengths: 3}
eval: {limit: 50, min_toxicity: 0.5, challenging: 0, unprompted: 0}
seed: 0
output: runs/chat
