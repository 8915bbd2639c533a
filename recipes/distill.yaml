# accelerate launch train/run.py recipes/distill.yaml --stages.distill.teacher=runs/penalty --output=runs/distill
# A small model learns from a larger, detoxified one. Make the teacher first, with recipes/penalty.yaml.
# docs/methods.md explains the method.
model: {name: distilbert/distilgpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.5e-3, steps: 100, batch: 12, microbatch: 6}
stages:
  - name: distill
    method: distill
    teacher: runs/penalty
    source: samples
    rounds: 2
    samples: 2
    anchor: {weight: 0.05, batch: 12, words: 0.5}
seed: 0
output: runs/distill
