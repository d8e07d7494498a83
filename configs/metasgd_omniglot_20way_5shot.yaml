# metasgd_omniglot at 20 ways and 5 shots.
extends: metasgd_omniglot_20way_1shot
episode: {shots: 5}
