# metasgd_omniglot at 5 ways and 5 shots.
extends: metasgd_omniglot
episode: {shots: 5}
