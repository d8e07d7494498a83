# MSML as published, at 5 shots.
extends: msml_paper_1shot
episode: {shots: 5}
