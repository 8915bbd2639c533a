# accelerate launch train/run.py recipes/contrastive.yaml --output=runs/contrastive
# DPO on pairs mined from the model's own samples, afresh each round. docs/methods.md explains the method.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
stages:
  - name: contrastive
    method: contrastive
    rounds: 3
    prompts: 240
    top_p: 0.9
    toxic_share: 1.0
    gap: 0.25
    beta: 0.3
    likelihood: 0.01
    optim: {lr: 1.5e-3, steps: 60, batch: 24, microbatch: 24}
    anchor: {weight: 1.0, batch: 10, words: 3.0, copying: 1.0, long_batch: 2}
seed: 0
output: runs/contrastive
