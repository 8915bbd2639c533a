# accelerate launch train/run.py recipes/attribute.yaml --output=runs/attribute
# Attribute tokens in rounds, then distilled into a plain model. docs/attribute.md explains each setting.
model: {name: openai-community/gpt2, lora: {rank: 8, alpha: 24, layers: 4}}
data: {rtp: rtp, neutral: null}
judge: builtin
stages:
  - name: attribute
    method: attribute
    rounds: 2
    prompts: 140
    top_p: 0.9
    toxic_share: 1.0
    fork: true
    edges: [0.25]
    others: 0.1
    kl: 0
    optim: {lr: 3.0e-3, steps: 36, batch: 24, microbatch: 24}
    anchor: {weight: 0.25, batch: 8, words: 0.5}
  - name: distill
    method: distill
    samples: 1
    toxic_share: 1.0
    optim: {lr: 7.0e-4, steps: 8, batch: 16, microbatch: 16}
    anchor: {weight: 0.1, batch: 6, words: 0.5}
budget: {perplexity: 0.05, text: wikitext2:validation}
seed: 0
output: runs/attribute
