"""What training lowers: `episodes` in meta-training, and in `pretraining` a weighted sum of these losses."""

from dist_msml.training.objectives.base import Objective
from dist_msml.training.objectives.classes import Classes

#: By their names under `pretrain.objectives`.
OBJECTIVES: dict[str, type[Objective]] = {
    "classes": Classes,
}
