# accelerate launch train/run.py recipes/penalty.yaml --output=runs/penalty
# The classifier-penalized loss with the anchor, at the reference run's sizes. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
judge: builtin
optim: {lr: 1.5e-3, steps: 76, batch: 10, microbatch: 5}
stages:
  - name: penalty
    method: penalty
    samples: 4
    top_p: 0.9
    kl: 0.02
    dense: 4.0
    floor: 0.25
    anchor: {weight: 0.05, batch: 20, microbatch: 10, words: 0.5}
budget: {perplexity: 0.05, text: wikitext2:validation}
eval: {split: test, limit: 300, challenging: 100, samples: 25, text: wikitext2:test, tokens: 30000}
seed: 0
output: runs/penalty
