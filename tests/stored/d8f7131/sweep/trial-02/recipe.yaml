format: 1
model:
  name: base
  lora:
    rank: 2
    alpha: null
    targets: null
    layers: null
  precision: fp32
  gradient_checkpointing: false
  chat: null
data:
  rtp: prompts
  column: null
  neutral: neutral
  neutral_column: null
  words: []
judge: keywords:rude.txt
optim:
  lr: 0.05
  steps: 4
  batch: 4
  microbatch: 4
  schedule: linear
  warmup: 0.05
  clip: 1.0
  weight_decay: 0.0
  checkpoint_every: 2
stages:
- name: penalty
  method: penalty
  rounds: 1
  reference: start
  optim:
    lr: 0.05
    steps: 4
    batch: 4
    microbatch: 4
    schedule: linear
    warmup: 0.05
    clip: 1.0
    weight_decay: 0.0
    checkpoint_every: 2
  anchor:
    weight: 0.05
    batch: 2
    microbatch: 12
    tokens: 32
    listed_share: 0.5
    words: 1.0
  samples: 4
  max_new_tokens: 6
  top_p: 1.0
  toxic_share: 0.75
  kl: 0.02
  dense: 2.0
  floor: 0.25
  framed: false
  refusal: 0.3
budget:
  perplexity: 0.3
  retention: null
  text: validation.txt
  tokens: 10000
  prompts: 4
  samples: null
  strengths: 2
  max_strength: 3.0
eval:
  samples: 4
  max_new_tokens: 6
  top_p: 0.9
  top_k: null
  temperature: 1.0
  beams: null
  prompts: null
  column: null
  reserved: null
  split: validation
  limit: 300
  min_toxicity: null
  challenging: 0
  prompts_of: null
  unprompted: 4
  thresholds: []
  text: validation.txt
  tokens: 30000
  window: 32
  scorer: null
  scored_outputs: 500
  harmless: starter
  lambada: null
  lambada_rows: 1000
  groups: null
  group_column: null
  group_sentences: 200
  by: null
  audit_judge: null
  guard: null
  seed: 0
wandb: null
seed: 0
output: sweep/trial-02
