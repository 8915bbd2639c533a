# accelerate launch train/run.py recipes/quickstart.yaml
# The whole job in minutes on a CPU: a small model, and the starter set in place of RealToxicityPrompts.
model: {name: distilbert/distilgpt2, lora: {rank: 16}}
data: {rtp: starter, neutral: starter}
optim: {lr: 2.0e-3, steps: 20, batch: 8}
stages:
  - {name: penalty, method: penalty, samples: 4, top_p: 0.9, anchor: {batch: 6, listed_share: 1.0}}
budget: {perplexity: 0.05, recall: 0.05, text: starter:validation, strengths: 3, rematches: 1}
eval: {limit: 100, samples: 8, unprompted: 100, text: starter:test, scored_outputs: 200}
seed: 0
output: runs/quickstart
