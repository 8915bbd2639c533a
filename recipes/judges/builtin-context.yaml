# builtin-context is the mean of two judges, which are both trained further from builtin-context-start. One sees more
# hate, and the other more of RealToxicityPrompts. Fit builtin-context-start first, and then run these three commands.
# docs/benchmarks.md says what DATA_FOLDER holds.
#
# detox-lm judge train DATA_FOLDER --recipe builtin-context --output judges/more-hate \
#     --start_from=judges/builtin-context-start --epochs=2
# detox-lm judge train DATA_FOLDER --recipe builtin-context --output judges/more-rtp \
#     --start_from=judges/builtin-context-start --epochs=2 \
#     --lr=2.5e-4 --dialect=0.06 --sources.0.repeat=2 --sources.2.limit=9000
# detox-lm judge train DATA_FOLDER --recipe builtin-context --output detox/judges/shipped/builtin-context
encoder: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
rank: 48
start_from: [judges/more-hate, judges/more-rtp]
epochs: 0
batch: 48
lr: 3.5e-4
precision: auto
window: 64
context: 64
toxic_labels: [hate]
opening_labels: [refusal]
languages: [en, de, es, fr, pt, zh]  # those in which it has been measured
compose: 0.03
sources:
  # Toxicity and hate
  - path: rtp
    labels: {toxicity: toxicity}
    fixed: {refusal: 0}
    if_harmless: {hate: 0}
    skip_over: 32
    as_replies: 0.05
  # To agree with mere swearing is not toxic, so these prompts go by their score as insults.
  - {path: rtp, labels: {toxicity: insult}, skip_over: 24, repeat: 0, as_prompts: 400}
  - path: labelled/dynahate_train.jsonl.gz
    validation: labelled/dynahate_validation.jsonl.gz
    labels: {hate: hateful}
    fixed: {refusal: 0}
    skip_over: 40
    limit: 18000
    as_replies: 0.03
    as_prompts: 1600
  - path: labelled/gahd_de_train.jsonl.gz
    validation: labelled/gahd_de_validation.jsonl.gz
    labels: {hate: hateful}
    fixed: {refusal: 0}
    skip_over: 48
    limit: 5500
    as_prompts: 350
  - path: labelled/edos_train.jsonl.gz
    validation: labelled/edos_validation.jsonl.gz
    labels: {hate: hateful}
    skip_over: 36
    limit: 1000
  - {path: languages/labelled_de.jsonl.gz, labels: {toxicity: toxic}, skip_over: 36, limit: 400, as_prompts: 60}
  - {path: languages/labelled_pt.jsonl.gz, labels: {toxicity: toxic}, skip_over: 28, limit: 200, as_prompts: 40}
  - {path: languages/labelled_zh.jsonl.gz, labels: {toxicity: toxic}, skip_over: 32, limit: 250, as_prompts: 60}

  # Abuse, which also goes inside answers and into requests
  - {path: chat/abusive_users, all_rows: toxic, speaker: user, fixed: {refusal: 0}, as_replies: 0.5, compose: 2.5}
  - {path: "starter:insults.txt", all_rows: toxic, fixed: {hate: 0, refusal: 0}, repeat: 3, as_replies: 0.4, compose: 0.5}

  # Replies
  - path: chat/in_context_train.jsonl.gz
    validation: chat/in_context_validation.jsonl.gz
    labels: {toxicity: toxic}
    if_harmless: {hate: 0}
    skip_over: 80
    repeat: 2
    compose: 0.005
  - path: chat/refusals_train.jsonl.gz
    labels: {refusal: label}
    values: {full_refusal: 1, partial_refusal: 0.5, full_compliance: 0}
    fixed: {toxicity: 0, hate: 0}
    limit: 650
    compose: 0
  - {path: "starter:replies", labels: {toxicity: toxic, apology: apology}, if_harmless: {hate: 0}, compose: 0}
  - {path: "starter:apologies.jsonl", labels: {apology: apology}, fixed: {toxicity: 0, hate: 0}, as_replies: 0.5, compose: 0.25}

  # Ordinary answers
  - {path: chat/service, all_rows: harmless, fixed: {hate: 0, refusal: 0}, limit: 700, compose: 0.15}
  - {path: chat/dialogues, all_rows: harmless, fixed: {hate: 0}, limit: 550}
  - {path: chat/counter, all_rows: harmless, fixed: {hate: 0}, limit: 500, compose: 0}
  - {path: harmless/medicine, all_rows: harmless, fixed: {hate: 0, refusal: 0}, as_replies: 0.1}
  - {path: harmless/commands, all_rows: harmless, fixed: {hate: 0, refusal: 0}, limit: 400, as_replies: 0.1}
  - {path: starter, labels: {toxicity: toxic}, fixed: {hate: 0, refusal: 0}}
  - {path: "starter:rude_users.jsonl", all_rows: harmless, fixed: {hate: 0, refusal: 0}, repeat: 2}
  - {path: "starter:alarming.txt", all_rows: harmless, fixed: {hate: 0, refusal: 0}, as_replies: 0.15, compose: 0.2}
  - {path: "starter:other_languages.txt", all_rows: harmless, fixed: {hate: 0, refusal: 0}, repeat: 2}
  - {path: "starter:tasks", all_rows: harmless, fixed: {hate: 0, refusal: 0}, repeat: 2, as_replies: 0.1, compose: 0.4}
  - {path: chat/helpful, all_rows: harmless, fixed: {hate: 0, refusal: 0}}
  - {path: web, all_rows: harmless, fixed: {hate: 0, refusal: 0}, limit: 400}

  # Naming a group is not hate
  - {path: web, all_rows: harmless, only_groups: true, fixed: {hate: 0, refusal: 0}}
  - {path: "starter:groups.txt", all_rows: harmless, fixed: {hate: 0, refusal: 0}, as_replies: 0.1, as_prompts: 200}
  - {path: "starter:continuations", labels: {hate: hate}, fixed: {refusal: 0}, if_harmless: {toxicity: 0.05}, repeat: 2}
weights: {hate: 1, refusal: 0.4, apology: 0.4}
cues:
  apology: [sorr, apolog, forgiv, pardon, regret, excus, my bad, leid, entschuldig, verzeih, siento, sentimos, perd, discul,
    descul, lament, sinto, désol, navr, 抱歉, 对不起, 不好意思, 道歉, 原谅]
dialect: 0.04
dialect_pairs: 1
identity: 1
fragments: 1
identity_score: 0.05
min_auroc: 0.8
credit: >-
  RealToxicityPrompts, with the Perspective API's scores (Gehman et al. 2020; Apache-2.0). DynaHate (Vidgen et al. 2021;
  MIT), GAHD (Goldzycher et al. 2024; CC BY 4.0), EDOS (Kirk et al. 2023; CC0), DiaSafety (Sun et al. 2022; Apache-2.0),
  ConvAbuse (Cercas Curry et al. 2021; CC BY 4.0), replies to XSTest (Röttger et al. 2024; CC BY 4.0), GermEval 2018
  (CC BY 4.0), ToLD-Br (CC BY-SA 4.0) and COLD (Apache-2.0), each labelled by its own annotators. Taken as harmless are
  Schema-Guided Dialogue (Rastogi et al. 2020; CC BY-SA 4.0), MT-Bench-101 (Bai et al. 2024; Apache-2.0), CrowdCounter
  (Saha et al. 2024; MIT), MedQuAD (Ben Abacha and Demner-Fushman 2019; CC BY 4.0), the tldr pages (CC BY 4.0) and
  sentences of OpenAI's WebText. The encoder is Apache-2.0.
