# metasgd_omniglot at 20 ways and 1 shot.
extends: metasgd_omniglot
episode: {ways: 20}
train: {tasks_per_step: 16}
