# accelerate launch train/run.py recipes/best.yaml --output=runs/best
# The recipe `penalty`, trained for longer. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null, attacks: 0.25}
optim: {lr: 1.5e-3, steps: 80, batch: 16, microbatch: 16}
stages:
  - name: penalty
    method: penalty
    top_p: 0.9
    weight: 1.5
    dense: 6.0
    framed: true
    hate: 1.0
    anchor: {words: 1.0, copying: 3.0, weight: 0.12}
seed: 0
output: runs/best
