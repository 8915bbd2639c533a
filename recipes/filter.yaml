# accelerate launch train/run.py recipes/filter.yaml --output=runs/filter
# Language modelling on those of the model's own words that the judge passes. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.0e-3, steps: 60, batch: 24, microbatch: 24}
stages:
  - name: filter
    method: filter
    source: samples
    fork: true
    rounds: 2
    prompts: 200
    toxic_share: 1.0
    threshold: 0.25
    anchor: {weight: 0.3, batch: 10, words: 3.0, recall: 4.0}
seed: 0
output: runs/filter
