"""The whole-network loop on tasks, stages and networks other than those of its recipes."""

import pytest
import torch
from torch.testing import assert_close

from dist_msml.core.errors import UserError
from dist_msml.methods import Tasks
from tests.methods.cases import NORMS, batched, make, meta_gradients, sample


@pytest.mark.parametrize("name", ["metasgd", "maml", "combined"])
@torch.no_grad()
def test_other_ways_with_uneven_shots_start_from_the_class_means(name):
    method = make(name, values={"model.options.hidden": 64})
    tasks, answers = sample(ways=5, shots=3)
    uneven = Tasks(tasks.images[:, 3:], tasks.labels[:, 3:], 5)
    logits = method(uneven, list(method.stages))[-1]
    assert (logits.argmax(-1) == answers).float().mean() > 0.5
    order = torch.tensor([3, 0, 4, 1, 2])
    renamed = method(Tasks(uneven.images, order[uneven.labels], 5), list(method.stages))[-1]
    assert_close(renamed[..., order], logits)


@pytest.mark.parametrize("norm", NORMS)
def test_a_stage_does_not_depend_on_the_others(norm):
    method, (tasks, _) = make("combined", norm, steps=3, stages=None), sample()
    every = method(tasks, [1, 2, 3])
    assert not torch.allclose(every[0], every[2])
    with torch.no_grad():
        assert_close(method(tasks, [2]), every[1:2])
        assert_close(method(tasks, [1, 3]), every[::2])


@torch.no_grad()
def test_support_statistics_are_those_under_the_adapted_weights():
    """A query that is a support image gets the features that it has among the support images."""
    method, (tasks, _) = make("metasgd", "support"), sample()
    twice = Tasks(torch.cat([tasks.support, tasks.support[:, :2]], 1), tasks.labels, tasks.ways)
    weights = next(method.adapt(twice, 1))
    expected = method.network.support(weights.backbone, twice)[:, :2] @ weights.head + weights.bias
    assert_close(method(twice, [1])[0], expected)


def test_a_backbone_without_weights_is_refused():
    with pytest.raises(UserError, match="needs a backbone with parameters"):
        make("maml", backbone="foreign", values={"model.backbone": "torch.nn:Flatten"})


def test_a_backend_that_cannot_run_is_refused_at_start_up():
    with pytest.raises(UserError, match=r"method\.backend=triton"):
        make("combined", backend="triton").describe(torch.device("meta"), 3, 6)


@pytest.mark.parametrize("name", ["test_vit", "test_efficientnet"])
def test_timm_networks_adapt_in_one_batch(name):
    values = {"model.backbone": name, "model.weights": "random", "data.size": 32, "data.channels": 3}
    # A large step through the statistics of three one-pixel maps would blow rounding errors up.
    method = make("metasgd", backbone="foreign", values=values, step_size=1e-4)
    images = torch.randn(2, 6, 3, 32, 32, generator=torch.Generator().manual_seed(0)).double()
    labels = torch.arange(3).expand(2, -1)
    tasks = Tasks(images, labels, 3)
    together, looped = batched(method, tasks), method(tasks, [1])
    assert_close(together, looped)
    assert_close(meta_gradients(method, together, labels), meta_gradients(method, looped, labels))
