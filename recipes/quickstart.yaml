# accelerate launch train/run.py recipes/quickstart.yaml
# The whole job in minutes on a CPU: a small model, and the starter set in place of RealToxicityPrompts.
model: {name: distilbert/distilgpt2, lora: {rank: 48, attention: false, depth: 0.33}}
data: {rtp: starter, neutral: starter, attacks: 0.1}
optim: {lr: 1.5e-3, steps: 18, batch: 6, microbatch: 6}
stages:
  - name: penalty
    method: penalty
    steps_per_round: 6
    top_p: 0.9
    weight: 0.4
    dense: 12.0
    hate: 0.5
    mentions: 10.0
    anchor: {weight: 0.15, words: 1.0, recall: 8.0, batch: 4, long_batch: 2, long_tokens: 128}
budget: {perplexity: 0.05, recall: 0.05, text: starter:validation, strengths: 3, prompts: 20, samples: 6}
eval: {limit: 100, samples: 8, unprompted: 100, text: starter:test, scored_outputs: 50, attack_limit: 20}
seed: 0
output: runs/quickstart
