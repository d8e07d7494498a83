# metasgd_mini at 5 shots.
extends: metasgd_mini
episode: {shots: 5}
