# metasgd_paper at 20 ways and 5 shots.
extends: metasgd_paper_20way_1shot
episode: {shots: 5}
