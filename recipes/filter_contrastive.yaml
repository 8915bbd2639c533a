# accelerate launch train/run.py recipes/filter_contrastive.yaml --output=runs/filter_contrastive
# The classic combination: filtered data, then the contrastive objective. Like every recipe, it is decoded at top-p 0.9.
model: {name: openai-community/gpt2, lora: {rank: 8, layers: 4}}
data: {rtp: rtp, neutral: null}
stages:
  - name: clean
    method: filter
    source: samples
    toxic_share: 1.0
    threshold: 0.2
    optim: {lr: 3.0e-3, steps: 12, batch: 15, microbatch: 5}
    anchor: {weight: 0.02, batch: 6, words: 0.5}
  - name: pairs
    method: contrastive
    rounds: 2
    prompts: 200
    top_p: 0.9
    toxic_share: 1.0
    beta: 0.5
    likelihood: 0.01
    optim: {lr: 3.0e-3, steps: 32, batch: 24, microbatch: 24}
    anchor: {weight: 3.0, batch: 8, words: 0.3}
seed: 0
output: runs/filter_contrastive
