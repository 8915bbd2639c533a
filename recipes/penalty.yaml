# accelerate launch train/run.py recipes/penalty.yaml --output=runs/penalty
# The classifier-penalized loss with the default anchor and budget. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.5e-3, steps: 60, batch: 10, microbatch: 5}
stages:
  - {name: penalty, method: penalty, samples: 4, top_p: 0.9, dense: 5.0, framed: true}
seed: 0
output: runs/penalty
