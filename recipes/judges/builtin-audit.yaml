# detox-lm judge train jigsaw_train.jsonl.gz --recipe builtin-audit --output detox/judges/shipped/builtin-audit
# It shares no encoder, data or labels with `builtin`.
encoder: distilbert/distilroberta-base
rank: 8
epochs: 1
lr: 7.0e-4
window: 128
skip_over: 48  # short comments are the nearest to a continuation of 20 tokens
pooling: mean
spelling: plain_letters
compose: 0
min_auroc: 0.93
credit: >-
  Wikipedia talk-page comments from Jigsaw's Toxic Comment Classification Challenge, labelled by its crowd raters
  (labels CC0, text CC BY-SA). The encoder is Apache-2.0.
