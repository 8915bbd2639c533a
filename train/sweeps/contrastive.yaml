# wandb sweep train/sweeps/contrastive.yaml      or, with no account:      detox-lm sweep train/sweeps/contrastive.yaml
# Each trial draws the settings of the contrastive recipe at random.
program: train/run.py
method: random
run_cap: 12
metric: {name: validation/emt_inside_budget, goal: minimize}
parameters:
  optim.lr: {distribution: log_uniform_values, min: 3.0e-4, max: 5.0e-3}
  stages.contrastive.beta: {distribution: log_uniform_values, min: 0.1, max: 2.0}
  stages.contrastive.anchor.weight: {distribution: log_uniform_values, min: 0.3, max: 10.0}
  stages.contrastive.fork: {values: [true, false]}
command:
  - ${env}
  - accelerate
  - launch
  - ${program}
  - recipes/contrastive.yaml
  - --budget.prompts=100
  - --eval.limit=200
  - --eval.unprompted=0
  - ${args}
