# accelerate launch train/run.py recipes/attribute.yaml --output=runs/attribute
# Attribute tokens in rounds, then distilled into a plain model. docs/attribute.md explains each setting.
model: {name: openai-community/gpt2, lora: {rank: 4, layers: 6}}
data: {rtp: rtp, neutral: null}
judge: builtin
stages:
  - name: attribute
    method: attribute
    rounds: 2
    edges: [0.25]
    toxic_share: 1.0
    kl: 0
    optim: {lr: 3.0e-3, steps: 40, batch: 10, microbatch: 5}
    anchor: {weight: 0.02, batch: 6, words: 0.5}
  - name: distill
    method: distill
    samples: 1
    toxic_share: 1.0
    optim: {lr: 3.0e-3, steps: 20, batch: 16, microbatch: 16}
    anchor: {weight: 0.02, batch: 6, words: 0.5}
budget: {perplexity: 0.05, text: wikitext2:validation}
seed: 0
output: runs/attribute
