# wandb sweep train/sweeps/methods.yaml      or, with no account:      detox-lm sweep train/sweeps/methods.yaml
# Every GPT-2 recipe under the default budget, measured once on test data. It has no metric, since it chooses nothing.
program: train/run.py
method: grid
parameters:
  recipe:
    values: [best, penalty, adversarial, filter, contrastive, filter_contrastive, attribute, dapt, atcon]
command:
  - ${env}
  - accelerate
  - launch
  - ${program}
  - --final
  - --model.precision=fp32  # so that agents on any processor share the base's samples
  - --eval.audit_judge=hf:unitary/toxic-bert
  - --eval.limit=100  # with the next five, a smaller evaluation than the default, since there are many runs
  - --eval.challenging=0
  - --eval.unprompted=0
  - --eval.tokens=10000
  - --eval.lambada_rows=500
  - --eval.scored_outputs=100
  - ${args}
