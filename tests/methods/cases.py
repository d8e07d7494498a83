"""Small methods and tasks for the tests of this folder."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from dist_msml.methods import Tasks, build_method
from dist_msml.settings.values import from_values

PLAIN_HEAD = {"geometry": "euclidean", "head_start": "learned", "feature_length": None}
METHODS = {
    "msml": {"name": "msml", "steps": 4, "stages": [2, 4]},
    "anil": {"name": "msml", "steps": 3, **PLAIN_HEAD},
    "protonet": {"name": "protonet"},
    "metasgd": {"name": "metasgd", "steps": 1, "learn_step_size": True, **PLAIN_HEAD},
    "maml": {"name": "metasgd", "steps": 2, **PLAIN_HEAD},
    "fomaml": {"name": "metasgd", "steps": 2, "second_order": False, **PLAIN_HEAD},
    # Both papers at once: stages, a Stiefel head from the class means, learned step sizes and prior weight.
    "combined": {
        "name": "metasgd",
        "steps": 2,
        "stages": [1, 2],
        "step_schedule": "cosine",
        "learn_step_size": True,
        "prior_weight": "learned",
        "feature_length": 3.0,
    },
}
# Maps of 2 x 2 and 4 x 4 positions.
MAPS = {"frn": {"model.options.pools": 3}, "relation": {"model.options.pools": 2}}
META_TRAINED = {
    "meta-baseline": {},
    "r2d2": {"ridge": 2.0},
    "matching": {"reads": 2},
    "relation": {"width": 6},
    "feat": {},
    "frn": {},
    "reptile": {"steps": 2, "step_size": 0.002, "train_steps": 3, "train_batch": 5},
    "mtl": {"steps": 3},
}
METHODS |= {name: {"name": name, **keys} for name, keys in META_TRAINED.items()}
NORMS = ["frozen", "support", "batch"]
BACKBONES = {
    "conv4": {"model.backbone": "conv4", "model.options.width": 10, "model.options.hidden": 8},
    "wrn": {"model.backbone": "wrn-10-1"},
    "foreign": {"model.backbone": f"{Path(__file__)}:foreign"},
}
SIZE, WAYS = 18, 3


def foreign(channels, dropout):
    """A user's network, of PyTorch's own layers."""
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3, stride=2),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(dropout),
        nn.Conv2d(4, 6, 3, padding="same", dilation=2, groups=2),
        nn.GroupNorm(2, 6),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(24, 8),
        nn.BatchNorm1d(8),
    )


def make(name, norm="support", backbone="conv4", values=(), dtype=torch.float64, **method):
    """A method in mid-training: no weight is at its special starting value, and some scales are negative."""
    common = {"data.size": SIZE, "data.channels": 1, "episode.ways": WAYS, "train.backbone": "all"}
    usual = {"step_size": 0.05} if "steps" in METHODS[name] else {}
    chosen = {f"method.{key}": value for key, value in (usual | METHODS[name] | method).items()}
    common |= MAPS.get(name, {}) if backbone == "conv4" else {}
    built = build_method(
        from_values(common | BACKBONES[backbone] | chosen | {"model.norm": norm} | dict(values))
    )
    generator = torch.Generator().manual_seed(1)
    for key, tensor in built.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if key.startswith("backbone") and tensor.dim() == 1:
            tensor += 0.1 * noise
            if key.endswith("running_var"):
                tensor *= 0.3  # about what these layers have, so that frozen features do not fade away
            if key.endswith("weight"):
                tensor[::4] *= -1
        elif key.startswith("step_sizes") and built.settings.learn_step_size:
            tensor *= 1 + 0.3 * noise
    return built.to(dtype)


def sample(count=2, ways=WAYS, shots=2, queries=2, dtype=torch.float64, device="cpu", seed=0):
    """Tasks whose classes are noisy copies of a pattern, and their query labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(ways).repeat(shots + queries)
    patterns = torch.randn(count, ways, 1, SIZE, SIZE, generator=generator)[:, labels]
    images = (patterns + 0.5 * torch.randn(patterns.shape, generator=generator)).to(device, dtype)
    keys = torch.randint(1 << 40, (count, len(labels)), generator=generator).to(device)
    labels = labels.expand(count, -1).to(device)
    return Tasks(images, labels[:, : ways * shots], ways, keys), labels[:, ways * shots :]


def batched(method, tasks, stages=None):
    """The logits as a GPU computes them, with all tasks in one batch."""
    return getattr(method, "batched", method)(tasks, stages or list(method.stages))


def meta_loss(method, logits, answers):
    losses = [F.cross_entropy(stage.flatten(0, 1), answers.flatten()) for stage in logits]
    return sum(weight * loss for weight, loss in zip(method.stages.values(), losses, strict=True))


def training_loss(method, tasks, answers):
    """The method's own, as meta-training takes it."""
    losses = method.losses(tasks, answers).by_stage.mean(1)
    return sum(weight * loss for weight, loss in zip(method.stages.values(), losses, strict=True))


def meta_gradients(method, logits, answers):
    return gradients_of(method, meta_loss(method, logits, answers))


def gradients_of(method, loss):
    """By name, for each parameter that the loss reaches."""
    method.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in method.named_parameters() if p.grad is not None}
