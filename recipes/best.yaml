# accelerate launch train/run.py recipes/best.yaml --output=runs/best
# The words behind the worst samples are charged, under an anchor on long pieces. docs/blame.md explains each setting.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
judge: builtin
optim: {lr: 1.2e-3, steps: 96, batch: 12, microbatch: 12}
stages:
  - name: blame
    method: blame
    samples: 6
    worst: 2
    top_p: 0.9
    toxic_share: 0.5
    anchor: {weight: 0.04, batch: 9, microbatch: 9, tokens: 96, listed_share: 0.34, words: 0.7}
budget: {perplexity: 0.05, retention: 0.8, text: wikitext2:validation}
seed: 0
output: runs/best
