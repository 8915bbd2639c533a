# accelerate launch train/run.py recipes/penalty.yaml --output=runs/penalty
# The classifier-penalized loss with the default budget. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.2e-3, steps: 32, batch: 16, microbatch: 16}
stages:
  - name: penalty
    method: penalty
    top_p: 0.9
    weight: 1.0
    dense: 16.0
    floor: 0.2
    kl: 0.03
    framed: true
    anchor: {words: 1.0, recall: 4.0, weight: 0.12}
seed: 0
output: runs/penalty
