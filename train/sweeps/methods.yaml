# wandb sweep train/sweeps/methods.yaml      or, with no account:      detox-lm sweep train/sweeps/methods.yaml
# Every family of method at one budget, with three training seeds each.
program: train/run.py
method: grid
metric: {name: validation/emt_inside_budget, goal: minimize}
parameters:
  recipe: {values: [filter, penalty, contrastive, attribute, filter_contrastive]}
  seed: {values: [0, 1, 2]}
command:
  - ${env}
  - accelerate
  - launch
  - ${program}
  - --budget.prompts=100
  - --eval.limit=200
  - --eval.unprompted=0
  - ${args}
