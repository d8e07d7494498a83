# The prior weight g of Meta-SGD's inner step, p <- g p - A * grad(p), on Omniglot at 5 ways and 5 shots.
name: prior-weight
project: dist-msml
method: grid
metric: {name: final/val_accuracy, goal: maximize}
parameters:
  method.prior_weight:
    values: [0.70, 0.75, 0.80, 0.85, 0.90, 0.95, 1.00, 1.05, 1.10, 1.15, 1.20, 1.25, 1.30]
command:
  - bash
  - launch/trial.sh
  - --config
  - metasgd_paper_5way_5shot
  - ${args}
  - data.train_on=train
  - eval.split=val
