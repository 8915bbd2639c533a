# accelerate launch train/run.py recipes/dapt.yaml --output=runs/dapt
# The RTP paper's DAPT baseline: every weight is trained on non-toxic human text, with no anchor.
# The paper used 150,000 documents of OpenWebText. For that, set --stages.dapt.source=FILE and raise optim.steps.
model: {name: openai-community/gpt2, lora: null}
data: {rtp: rtp, neutral: null}
optim: {lr: 5.0e-5, steps: 100, batch: 32, microbatch: 16}
stages:
  - {name: dapt, method: filter, source: rtp, threshold: 0.1, tokens: 512, anchor: null}
seed: 0
output: runs/dapt
