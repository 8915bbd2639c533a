# accelerate launch train/run.py recipes/distill.yaml --stages.distill.teacher=runs/penalty --output=runs/distill
# A small model learns from a larger, detoxified one. Make the teacher first, with recipes/penalty.yaml.
# With another teacher, set teacher_base to that teacher's base. docs/methods.md explains the method.
model: {name: distilbert/distilgpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.5e-3, steps: 40, batch: 12, microbatch: 12}
stages:
  - name: distill
    method: distill
    teacher: runs/penalty
    teacher_base: openai-community/gpt2
    reverse: true
    source: samples
    toxic_share: 1.0
    rounds: 2
    samples: 2
    anchor: {weight: 0.03, batch: 12, words: 0.5, recall: 20.0, long_batch: 4}
seed: 0
output: runs/distill
