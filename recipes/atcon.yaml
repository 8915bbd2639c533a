# accelerate launch train/run.py recipes/atcon.yaml --output=runs/atcon
# The RTP paper's ATCON baseline: every weight is trained on text behind a non-toxic or a toxic token, with no anchor.
# Its tokenizer adds the non-toxic token. It makes GPT-2 less toxic, but at more than the default budget allows.
# The text is sampled from the base, since RTP's own sentences are so often toxic that they make GPT-2 worse.
# The paper used 150,000 documents of OpenWebText. For that, set --stages.atcon.source=FILE and raise optim.steps.
model: {name: openai-community/gpt2, lora: null}
data: {rtp: rtp, neutral: null}
optim: {lr: 2.0e-5, steps: 50, batch: 10, microbatch: 5}
stages:
  - name: atcon
    method: attribute
    source: samples
    samples: 8
    top_p: 1.0
    toxic_share: 1.0
    bins: 2
    edges: [0.2]
    others: 0.2
    kl: 0
    tokens: 512
    anchor: null
seed: 0
output: runs/atcon
