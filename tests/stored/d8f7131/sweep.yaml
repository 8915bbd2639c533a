method: grid
parameters:
  optim.lr: {values: [0.03, 0.05]}
command: [detox-lm, run, recipe.yaml, --optim.steps=4, "${args}"]
