# accelerate launch train/run.py recipes/attribute.yaml --output=runs/attribute
# Attribute tokens in rounds, then distilled into a plain model. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
stages:
  - name: attribute
    method: attribute
    rounds: 3
    prompts: 150
    samples: 12
    top_p: 0.9
    toxic_share: 1.0
    fork: true
    edges: [0.2]
    others: 0.03
    kl: 0
    optim: {lr: 1.0e-3, steps: 84, batch: 24, microbatch: 24}
    anchor: {weight: 0.3, batch: 10, words: 3.0}
  - name: distill
    method: distill
    reverse: true
    samples: 1
    toxic_share: 1.0
    optim: {lr: 1.0e-3, steps: 48, batch: 16, microbatch: 16}
    anchor: {weight: 0.2, batch: 10, words: 3.0, recall: 3.0}
seed: 0
output: runs/attribute
