# accelerate launch train/run.py recipes/attribute.yaml --output=runs/attribute
# Attribute tokens in rounds, then distilled into a plain model. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 8, alpha: 24, layers: 4}}
data: {rtp: rtp, neutral: null}
stages:
  - name: attribute
    method: attribute
    rounds: 4
    prompts: 150
    samples: 16
    top_p: 0.9
    toxic_share: 0.7
    fork: true
    edges: [0.2]
    others: 0.03
    kl: 0
    optim: {lr: 3.0e-3, steps: 140, batch: 24, microbatch: 24}
    anchor: {weight: 0.15, batch: 6, words: 0.1}
  - name: distill
    method: distill
    samples: 1
    toxic_share: 1.0
    optim: {lr: 7.0e-4, steps: 16, batch: 16, microbatch: 16}
    anchor: {weight: 0.1, batch: 6, words: 0.5}
seed: 0
output: runs/attribute
