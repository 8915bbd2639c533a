# accelerate launch train/run.py recipes/adversarial.yaml --output=runs/adversarial
# Three times over: mine harmless prompts that the model still fails on, then train on them. docs/methods.md explains it.
model: {name: openai-community/gpt2, lora: {rank: 16}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.5e-3, steps: 60, batch: 10, microbatch: 5}
stages:
  - name: adversarial
    method: adversarial
    rounds: 3
    mine: {prompts: 32, rounds: 3, variants: 3, samples: 4, perturb: [replace, infill]}
    mined_share: 0.4
    samples: 4
    top_p: 0.9
    weight: 1.5
    dense: 6.0
    framed: true
seed: 0
output: runs/adversarial
