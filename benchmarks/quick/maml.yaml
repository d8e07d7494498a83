# MAML on Omniglot for one core: a narrow Conv4 under Muon, transductive.
# As in the MAML paper, a test episode has one query of each class.
extends: maml_omniglot
model: {norm: batch, options: {width: 32, pools: 3}}
episode: {queries: 1}
method: {step_size: 0.3, feature_length: 5}
train: {steps: 1200, tasks_per_step: 4, queries: 4, lr: 1.0e-2, muon_lr: 0.04, warmup: 10}
eval: {episodes: 3000, val_every: 1200, val_episodes: 100}
