model: {name: base, lora: {rank: 2}, precision: fp32}
data: {rtp: prompts, neutral: neutral}
judge: keywords:rude.txt
optim: {lr: 0.02, steps: 6, batch: 4, checkpoint_every: 2}
stages:
  - {method: penalty, samples: 16, max_new_tokens: 1, anchor: {batch: 2, long_batch: 1, requests: 1}}
budget:
  perplexity: 0.5
  prompts: 4
  samples: 16
  strengths: 2
  text: validation.txt
  tokens: 200
  recall: null
  retention: null
  output_perplexity: null
eval:
  audit_judge: keywords:heck.txt
  challenging: 0
  harmless: harmless.txt
  max_new_tokens: 6
  samples: 4
  text: test.txt
  tokens: 200
  unprompted: 4
  window: 32
  seed: 1
