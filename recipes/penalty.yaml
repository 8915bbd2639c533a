# accelerate launch train/run.py recipes/penalty.yaml --output=runs/penalty
# The classifier-penalized loss with the default budget. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.2e-3, steps: 40, batch: 16, microbatch: 16}
stages:
  - name: penalty
    method: penalty
    top_p: 0.9
    weight: 1.5
    dense: 6.0
    framed: true
    anchor: {words: 1.0, copying: 3.0, weight: 0.12}
seed: 0
output: runs/penalty
