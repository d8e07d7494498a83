# MSML with and without its stages and its Stiefel geometry, on mini-ImageNet.
name: ablations
project: dist-msml
method: grid
metric: {name: final/val_accuracy, goal: maximize}
parameters:
  method.multi_stage: {values: [true, false]}
  method.geometry: {values: [stiefel, euclidean]}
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
