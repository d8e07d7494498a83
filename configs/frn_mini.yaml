# FRN with ResNet-12 on mini-ImageNet: inductive, training classes only. As published, it trains at 5 shots;
# `dist-msml evaluate RUN_DIR episode.shots=1` scores the same weights at 1.
data:
  path: data/mini-imagenet
  size: 84
  resize: 92
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: resnet12}
episode: {shots: 5}
method: {name: frn}
pretrain:
  epochs: 350
  schedule: step
  decay: 0.1
  decay_every: 150
  augment: {area: 0.08, flip: true, colour: 0.4}
train:
  steps: 14000
  ways: 20
  backbone: all
  optimizer: sgd
  lr: 1.0e-3
  weight_decay: 5.0e-4
  schedule: step
  decay: 0.1
  decay_every: 6000
  augment: {area: 0.08, flip: true, colour: 0.4}
  log_every: 100
