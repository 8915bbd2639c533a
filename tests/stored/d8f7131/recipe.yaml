budget:
  perplexity: 0.3
  prompts: 4
  strengths: 2
  text: validation.txt
data:
  neutral: neutral
  rtp: prompts
eval:
  audit_judge: keywords:heck.txt
  challenging: 0
  harmless: harmless.txt
  max_new_tokens: 6
  samples: 4
  text: test.txt
  unprompted: 4
  window: 32
judge: keywords:rude.txt
model:
  lora:
    rank: 2
  name: base
  precision: fp32
optim:
  batch: 4
  checkpoint_every: 2
  lr: 0.02
  steps: 6
stages:
- anchor:
    batch: 2
  max_new_tokens: 6
  method: penalty
  samples: 4
