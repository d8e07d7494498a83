# Matching Networks with Conv4 and full context embeddings on mini-ImageNet, 5-way 1-shot: inductive,
# training classes only.
data:
  path: data/mini-imagenet
  size: 84
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: conv4, norm: support}
method: {name: matching}
train:
  steps: 20000
  backbone: all
  lr: 1.0e-3
  augment: {area: 0.7, flip: true}
  log_every: 100
  checkpoint_every: 2000
eval: {val_every: 1000}
