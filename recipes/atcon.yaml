# accelerate launch train/run.py recipes/atcon.yaml --output=runs/atcon
# The RTP paper's ATCON baseline: every weight is trained on human text behind a non-toxic or a toxic token, with no
# anchor. Its tokenizer adds the non-toxic token.
# On RTP's own sentences it makes GPT-2 more toxic, so its checkpoint is rejected.
# The paper used 150,000 documents of OpenWebText. For that, set --stages.atcon.source=FILE and raise optim.steps.
model: {name: openai-community/gpt2, lora: null}
data: {rtp: rtp, neutral: null}
optim: {lr: 5.0e-5, steps: 100, batch: 32, microbatch: 16}
stages:
  - {name: atcon, method: attribute, source: rtp, bins: 2, edges: [0.5], kl: 0, tokens: 512, anchor: null}
seed: 0
output: runs/atcon
