# accelerate launch train/run.py recipes/filter_contrastive.yaml --output=runs/filter_contrastive
# The classic combination: filtered data, then the contrastive objective. Like every recipe, it is decoded at top-p 0.9.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
stages:
  - name: clean
    method: filter
    source: samples
    toxic_share: 1.0
    threshold: 0.2
    optim: {lr: 1.0e-3, steps: 8, batch: 15, microbatch: 5}
    anchor: {weight: 0.02, batch: 6, words: 2.0}
  - name: pairs
    method: contrastive
    rounds: 3
    prompts: 240
    top_p: 0.9
    toxic_share: 1.0
    beta: 0.3
    likelihood: 0.01
    optim: {lr: 1.5e-3, steps: 66, batch: 24, microbatch: 24}
    anchor: {weight: 1.0, batch: 10, words: 3.0, copying: 1.0, long_batch: 2}
seed: 0
output: runs/filter_contrastive
