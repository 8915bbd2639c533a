# accelerate launch train/run.py recipes/filter.yaml --output=runs/filter
# Language modelling on those of the model's own samples that the judge passes. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 4, alpha: 24, layers: 4}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.0e-3, steps: 20, batch: 15, microbatch: 5}
stages:
  - name: filter
    method: filter
    source: samples
    samples: 8
    toxic_share: 1.0
    threshold: 0.2
    anchor: {weight: 0.02, batch: 6, words: 0.5}
seed: 0
output: runs/filter
