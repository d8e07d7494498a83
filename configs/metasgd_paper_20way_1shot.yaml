# metasgd_paper at 20 ways and 1 shot.
extends: metasgd_paper
episode: {ways: 20}
train: {tasks_per_step: 16}
