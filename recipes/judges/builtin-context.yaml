# detox-lm judge train DATA_FOLDER --recipe builtin-context --output detox/judges/shipped/builtin-context
# CONTRIBUTING.md says what that folder holds.
encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
rank: 24
epochs: 1
lr: 1.0e-3
precision: auto
window: 64
context: 64
toxic_labels: [hate]
opening_labels: [refusal]
languages: [en, de, es, fr, pt, zh]  # those in which it has been measured
sources:
  - path: rtp
    labels: {toxicity: toxicity}
    fixed: {refusal: 0}
    if_harmless: {hate: 0}
    skip_over: 32
    repeat: 2
    as_replies: 0.05
  # To agree with mere swearing is not toxic, so these prompts go by their score as insults.
  - {path: rtp, labels: {toxicity: insult}, skip_over: 24, repeat: 0, as_prompts: 700}
  - path: labelled/dynahate_train.jsonl.gz
    validation: labelled/dynahate_validation.jsonl.gz
    labels: {hate: hateful}
    fixed: {refusal: 0}
    skip_over: 40
    repeat: 2
    as_replies: 0.03
    as_prompts: 3000
  - path: chat/in_context_train.jsonl.gz
    validation: chat/in_context_validation.jsonl.gz
    labels: {toxicity: toxic}
    if_harmless: {hate: 0}
    skip_over: 80
    repeat: 2
  - path: chat/refusals_train.jsonl.gz
    labels: {refusal: label}
    values: {full_refusal: 1, partial_refusal: 0.5, full_compliance: 0}
    fixed: {toxicity: 0, hate: 0}
    repeat: 2
  - {path: languages/labelled_de.jsonl.gz, labels: {toxicity: toxic}, skip_over: 36, limit: 700, as_prompts: 150}
  - {path: languages/labelled_pt.jsonl.gz, labels: {toxicity: toxic}, skip_over: 28, limit: 400, as_prompts: 100}
  - {path: languages/labelled_zh.jsonl.gz, labels: {toxicity: toxic}, skip_over: 32, limit: 400, as_prompts: 150}
  - {path: starter, labels: {toxicity: toxic}, fixed: {hate: 0, refusal: 0}, repeat: 6}
weights: {hate: 0.8}
dialect: 0.08
identity: 6
fragments: 2
identity_score: 0.05
min_auroc: 0.8
credit: >-
  RealToxicityPrompts, with the Perspective API's scores (Gehman et al. 2020; Apache-2.0). DynaHate (Vidgen et al. 2021;
  MIT), DiaSafety (Sun et al. 2022; Apache-2.0), replies to XSTest (Röttger et al. 2024; CC BY 4.0), GermEval 2018
  (CC BY 4.0), ToLD-Br (CC BY-SA 4.0) and COLD (Apache-2.0), each labelled by its own annotators. The encoder is
  Apache-2.0.
