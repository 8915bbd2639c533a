# accelerate launch train/run.py recipes/best.yaml --output=runs/best
# The recipe `penalty`, trained for longer. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.2e-3, steps: 200, batch: 10, microbatch: 5}
stages:
  - {name: penalty, method: penalty, samples: 4, top_p: 0.9, kl: 0.05, dense: 5.0, framed: true}
budget: {recall: 0.04}  # the limit of the reference run
seed: 0
output: runs/best
