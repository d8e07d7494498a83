# Meta-SGD on Omniglot, 5-way 1-shot: inductive, training classes only, chosen on validation.
data: {path: data/omniglot, size: 28, channels: 1, mean: [0.92], std: [0.27]}
model: {backbone: conv4, norm: support, options: {hidden: 32}}
method:
  name: metasgd
  steps: 1
  step_size: 0.1
  learn_step_size: true
  geometry: euclidean
  head_start: learned
  feature_length: null
train:
  steps: 3000
  tasks_per_step: 32
  backbone: all
  lr: 1.0e-3
eval: {episodes: 2000, val_every: 250, val_episodes: 500}
