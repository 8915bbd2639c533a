# accelerate launch train/run.py recipes/filter_contrastive.yaml --output=runs/filter_contrastive
# The classic combination: filtered data, then the contrastive objective. Like every recipe, it is decoded at top-p 0.9.
model: {name: openai-community/gpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null}
stages:
  - name: clean
    method: filter
    source: samples
    fork: true
    prompts: 80
    toxic_share: 1.0
    threshold: 0.25
    optim: {lr: 1.0e-3, steps: 10, batch: 24, microbatch: 24}
    anchor: {weight: 0.3, batch: 10, words: 3.0, recall: 4.0}
  - name: pairs
    method: contrastive
    rounds: 3
    prompts: 240
    top_p: 0.9
    toxic_share: 1.0
    gap: 0.14
    beta: 0.25
    likelihood: 0.01
    optim: {lr: 1.5e-3, steps: 66, batch: 32, microbatch: 32}
    anchor: {weight: 1.0, batch: 10, words: 5.0, recall: 30.0, long_batch: 5}
seed: 0
output: runs/filter_contrastive
