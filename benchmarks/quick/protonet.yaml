# Prototypical networks on Omniglot for one core.
extends: protonet_omniglot
train: {steps: 1500, tasks_per_step: 2}
eval: {val_every: 1500, val_episodes: 100}
