# accelerate launch train/run.py recipes/penalty.yaml --output=runs/penalty
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
judge: builtin
optim: {lr: 1.0e-3, steps: 100, batch: 8, microbatch: 4}
stages:
  - name: penalty
    method: penalty
    samples: 6
    top_p: 0.9
    kl: 0.02
    dense: 2.0
    floor: 0.25
    anchor: {weight: 0.05}
budget: {perplexity: 0.05, text: wikitext2:validation}
eval: {split: test, limit: 300, challenging: 100, samples: 25, text: wikitext2:test, tokens: 30000}
seed: 0
output: runs/penalty
