# A Bayesian search of MSML's step sizes and stages, on mini-ImageNet.
name: step-sizes-and-stages
project: dist-msml
method: bayes
run_cap: 60
metric: {name: final/val_accuracy, goal: maximize}
parameters:
  method.step_size: {distribution: log_uniform_values, min: 0.01, max: 0.3}
  method.step_schedule: {values: [constant, exponential, cosine]}
  train.method_lr: {distribution: log_uniform_values, min: 1.0e-3, max: 1.0e-1}
  method.steps: {value: 100}
  method.stages: {values: [[5, 20, 100], [10, 30, 100], [21, 51, 100], [50, 75, 100]]}
  method.stage_weights: {values: [[0.1, 0.2, 0.7], [0.33, 0.33, 0.34], [0.5, 0.3, 0.2]]}
  # Without this, every trial pretrains the same backbone again:
  # pretrain.reuse: {value: runs/pretrained}
command:
  - bash
  - launch/trial.sh
  - --config
  - msml_mini
  - ${args}
  - data.train_on=train
  - eval.split=val
