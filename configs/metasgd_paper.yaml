# Meta-SGD as in the weighted-prior paper, 5-way 1-shot: training and validation classes, transductive.
# The paper's weighted forms are method.prior_weight=0.8 and method.prior_weight=1-alpha.
data: {path: data/omniglot, train_on: train+val, size: 28, channels: 1, mean: [0.92], std: [0.27]}
model: {backbone: conv4, norm: batch, options: {hidden: 32}}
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
  lr: 2.0e-3
  method_lr: 2.0e-2
