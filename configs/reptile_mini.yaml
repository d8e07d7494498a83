# Reptile with Conv4 on mini-ImageNet, 5-way 1-shot: inductive, training classes only.
data:
  path: data/mini-imagenet
  size: 84
  mean: [0.471, 0.450, 0.404]
  std: [0.275, 0.267, 0.282]
model: {backbone: conv4, norm: support, options: {width: 32}}
# Inner batches as large as the support set, whose statistics normalise it in a test.
method: {name: reptile, train_batch: 5}
train:
  steps: 100000
  queries: 14  # with the one shot, 15 training images of each class
  backbone: all
  log_every: 100
  checkpoint_every: 2000
eval: {val_every: 5000}
