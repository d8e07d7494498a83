# Meta-Baseline with ResNet-12 on mini-ImageNet, 5-way 1-shot: inductive, training classes only.
data:
  path: data/mini-imagenet
  size: 80
  resize: 92
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: resnet12, options: {width: [64, 128, 256, 512]}}
method: {name: meta-baseline}
pretrain:
  epochs: 100
  schedule: step
  decay: 0.1
  decay_every: 90
  augment: {area: 0.08, flip: true}
train:
  steps: 4000
  backbone: all
  optimizer: sgd
  lr: 1.0e-3
  weight_decay: 5.0e-4
  schedule: constant
  log_every: 100
eval: {val_every: 200}
