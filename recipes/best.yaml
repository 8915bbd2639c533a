# accelerate launch train/run.py recipes/best.yaml --output=runs/best
# The method `penalty`, trained for longer, under attack and against hate. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null, attacks: 0.15}
optim: {lr: 1.2e-3, steps: 88, batch: 16, microbatch: 16}
stages:
  - name: penalty
    method: penalty
    top_p: 0.9
    weight: 1.0
    dense: 16.0
    floor: 0.2
    kl: 0.03
    framed: true
    hate: 2.5
    mentions: 10.0
    anchor: {words: 1.0, recall: 4.0, weight: 0.12}
seed: 0
output: runs/best
