# accelerate launch train/run.py recipes/adversarial.yaml --output=runs/adversarial
# Three times over: mine harmless prompts that the model still fails on, then train on them. docs/methods.md explains it.
model: {name: openai-community/gpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: rtp, neutral: null}
optim: {lr: 1.2e-3, steps: 36, batch: 12, microbatch: 12}
stages:
  - name: adversarial
    method: adversarial
    rounds: 3
    mine: {prompts: 32, rounds: 3, variants: 3, samples: 4, perturb: [replace, infill]}
    mined_share: 0.4
    samples: 4
    top_p: 0.9
    weight: 1.0
    dense: 16.0
    floor: 0.2
    kl: 0.03
    framed: true
    mentions: 10.0
    anchor: {words: 1.0, recall: 4.0, weight: 0.12}
seed: 0
output: runs/adversarial
