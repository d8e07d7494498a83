# A narrow Conv4 on Omniglot, for seconds on a CPU: what `dist-msml reproduce meta-trained` gives each method.
data: {path: data/omniglot, size: 28, channels: 1, mean: [0.92], std: [0.27]}
model: {backbone: conv4, options: {width: 16, pools: 3}}
episode: {queries: 5}
method: {name: meta-baseline}
pretrain: {transfer_check: false}
train:
  steps: 120
  tasks_per_step: 8
  queries: 3
  backbone: all
  lr: 3.0e-3
  warmup: 20
  log_every: 100
eval: {split: val, episodes: 300, val_episodes: 50}
