# accelerate launch train/run.py recipes/contrastive.yaml --output=runs/contrastive
# DPO on pairs mined from the model's own samples, afresh each round. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 8, layers: 4}}
data: {rtp: rtp, neutral: null}
optim: {lr: 3.0e-3, steps: 32, batch: 24, microbatch: 24}
stages:
  - name: contrastive
    method: contrastive
    rounds: 2
    prompts: 200
    samples: 8
    top_p: 0.9
    toxic_share: 1.0
    loss: dpo
    beta: 0.5
    likelihood: 0.01
    anchor: {weight: 3.0, batch: 8, words: 0.1}
seed: 0
output: runs/contrastive
