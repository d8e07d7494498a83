# metasgd_paper at 5 ways and 5 shots.
extends: metasgd_paper
episode: {shots: 5}
