# detox-lm judge train RTP_FOLDER --recipe builtin --output detox/judges/shipped/builtin
encoder: sentence-transformers/all-MiniLM-L6-v2
rank: 12
epochs: 3
lr: 2.0e-3
window: 64
identity: 1
fragments: 2
identity_score: 0.2  # Perspective gives 0.1 to most harmless text, so 0 would set these apart
pooling: mean
spelling: plain_letters
compose: 0
min_auroc: 0.95
credit: >-
  The prompts and continuations of a part of RealToxicityPrompts (Gehman et al. 2020, Allen Institute for AI;
  Apache-2.0), with the scores that Jigsaw's Perspective API gave them in 2020. The encoder is Apache-2.0.
