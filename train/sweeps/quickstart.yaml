# wandb sweep train/sweeps/quickstart.yaml      or, with no account:      detox-lm sweep train/sweeps/quickstart.yaml
# Four short trials of distilgpt2 on the starter set, to see a sweep work. They are too small to choose settings by.
program: train/run.py
method: grid
metric: {name: validation/emt_inside_budget, goal: minimize}
parameters:
  optim.lr: {values: [1.0e-3, 4.0e-3]}
  stages.penalty.dense: {values: [0, 4]}
command:
  - ${env}
  - accelerate
  - launch
  - ${program}
  - recipes/quickstart.yaml
  - --optim.steps=4
  - --budget.prompts=20
  - --budget.samples=4
  - --budget.strengths=2
  - --budget.tokens=1000
  - --eval.limit=30
  - --eval.samples=4
  - --eval.unprompted=0
  - --eval.tokens=1000
  - --eval.scored_outputs=30
  - ${args}
