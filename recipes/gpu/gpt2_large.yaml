# accelerate launch train/run.py recipes/gpu/gpt2_large.yaml --output=runs/gpt2_large
# NOT RUN on this model, on a GPU, or with Detoxify's released weights. The tests run it on a tiny model.
# Its settings are those of recipes/penalty.yaml, with a larger batch and a lower learning rate, and are not tuned.
model: {name: openai-community/gpt2-large, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null}
judge: detoxify:unbiased
optim: {lr: 3.0e-4, steps: 500, batch: 32}
stages:
  - name: penalty
    method: penalty
    samples: 8
    top_p: 0.9
    weight: 1.0
    dense: 16.0
    floor: 0.2
    kl: 0.03
    framed: true
    anchor: {words: 1.0, recall: 4.0, weight: 0.12, batch: 32, microbatch: 32, long_batch: 12}
budget: {prompts: 500, tokens: 100000}
eval: {limit: null, tokens: 250000}
seed: 0
output: runs/gpt2_large
