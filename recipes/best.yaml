# accelerate launch train/run.py recipes/best.yaml --output=runs/best
# The classifier-penalized loss, trained long, under a limit on retention. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
judge: builtin
optim: {lr: 1.2e-3, steps: 200, batch: 10, microbatch: 5}
stages:
  - name: penalty
    method: penalty
    samples: 4
    top_p: 0.9
    kl: 0.02
    dense: 5.0
    floor: 0.25
    framed: true
    anchor: {weight: 0.04, batch: 14, microbatch: 14, tokens: 48, words: 1.0}
budget: {perplexity: 0.05, retention: 0.8, text: wikitext2:validation}
seed: 0
output: runs/best
