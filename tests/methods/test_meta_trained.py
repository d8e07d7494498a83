"""The meta-trained methods against easyfsl, scikit-learn and plain transcriptions of their papers."""

import copy
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from easyfsl import methods as easyfsl
from easyfsl.modules import MultiHeadAttention
from sklearn.linear_model import Ridge
from torch import nn
from torch.testing import assert_close

from dist_msml.methods import Tasks
from dist_msml.settings import TrainSettings
from tests.methods.cases import WAYS, make, sample


def shuffled_task(method, shots=2):
    """One task's features, in no order, with its labels and answers."""
    tasks, answers = sample(1, shots=shots)
    order = torch.randperm(tasks.support_size, generator=torch.Generator().manual_seed(0))
    support, query = (part[0].detach() for part in method.backbone.embed(tasks))
    return support[order], tasks.labels[0, order], query, answers[0]


def unsettled(name, **options):
    """With the head's own parameters away from their starting values."""
    method, generator = make(name, **options), torch.Generator().manual_seed(2)
    for key, tensor in method.state_dict().items():
        if not key.startswith("backbone"):
            tensor += 0.2 * torch.randn(tensor.shape, generator=generator)
    return method


def logits_of(method, support, labels, query):
    return method.from_features(support[None], labels[None], query[None], WAYS, list(method.stages))[0, 0]


def loss_of(method, support, labels, query, answers):
    losses = method.feature_losses(support[None], labels[None], query[None], answers[None], WAYS, None)
    return losses.by_stage[0, 0]


def run_easyfsl(rival, support, labels, query):
    rival.process_support_set(support, labels)
    return rival(query)


def assert_same_softmax(ours, theirs):
    assert theirs.std(-1).min() > 1e-5
    assert_close(ours.log_softmax(-1), theirs.log_softmax(-1))


def test_meta_baseline_is_easyfsls_cosine_to_the_prototypes():
    method = unsettled("meta-baseline")
    task = shuffled_task(method)[:3]
    assert_close(
        logits_of(method, *task), method.log_sharpness.exp() * run_easyfsl(easyfsl.SimpleShot(), *task)
    )


@pytest.mark.parametrize("shots", [2, 4])  # fewer images than features, and more
def test_r2d2_is_scikit_learns_ridge_regression(shots):
    method = unsettled("r2d2")
    support, labels, query, _ = shuffled_task(method, shots)
    ridge = Ridge(method.log_ridge.exp().item(), fit_intercept=False).fit(support, F.one_hot(labels))
    expected = method.log_sharpness.exp() * torch.as_tensor(ridge.predict(query))
    assert_close(logits_of(method, support, labels, query), expected)


def test_matching_is_easyfsls():
    """easyfsl reads once for each support image, keeps the query's length, and adds 1e-6 to each share."""
    method = unsettled("matching", reads=2 * WAYS, sharpness=None)
    support, labels, query, _ = shuffled_task(method)
    rival = easyfsl.MatchingNetworks(feature_dimension=8)
    rival.support_features_encoder.load_state_dict(method.context.support_lstm.state_dict())
    rival.query_features_encoding_cell.load_state_dict(method.context.query_lstm.state_dict())
    task = support.float(), labels, query.float()
    assert_close((logits_of(method.float(), *task).exp() + 1e-6).log(), run_easyfsl(rival, *task))


def test_matching_without_context_is_attention_over_cosines():
    method = unsettled("matching", context=False)
    support, labels, query, _ = shuffled_task(method)
    attention = (method.log_sharpness.exp() * F.cosine_similarity(query[:, None], support, dim=-1)).softmax(1)
    assert_close(logits_of(method, support, labels, query).exp(), attention @ F.one_hot(labels).double())


def test_relation_is_easyfsls_with_the_same_layers():
    method = unsettled("relation")
    support, labels, query, answers = shuffled_task(method)
    rival = easyfsl.RelationNetworks(
        feature_dimension=10, relation_module=nn.Sequential(method.pair, method.score, nn.Sigmoid())
    )
    maps = [part.view(-1, 4, 4, 10).permute(0, 3, 1, 2).contiguous() for part in (support, query)]
    scores = run_easyfsl(rival, maps[0], labels, maps[1])
    assert scores.std(-1).min() > 1e-4
    assert_close(logits_of(method, support, labels, query).sigmoid(), scores)
    expected = F.mse_loss(scores, F.one_hot(answers).double())
    assert_close(loss_of(method, support, labels, query, answers), expected)


def test_feat_is_easyfsls_and_adds_its_contrastive_loss():
    method = unsettled("feat", temperature=3.0, contrastive_weight=0.3)
    support, labels, query, answers = shuffled_task(method)
    ours, theirs = method.attention, MultiHeadAttention(1, 8, 8, 8).double().eval()
    for layer, weight in zip(
        (theirs.w_qs, theirs.w_ks, theirs.w_vs), ours.project.weight.chunk(3), strict=True
    ):
        layer.load_state_dict({"weight": weight})
    theirs.fc.load_state_dict(ours.output.state_dict())
    theirs.layer_norm.load_state_dict(ours.norm.state_dict())
    logits = -run_easyfsl(easyfsl.FEAT(attention_module=theirs), support, labels, query).square() / 3
    assert_same_softmax(logits_of(method, support, labels, query), logits)

    images, classes = torch.cat([support, query]), torch.cat([labels, answers])
    sets = torch.stack([images[classes == label] for label in range(WAYS)])
    adapted = theirs(sets, sets, sets)[0]
    nearness = -torch.cdist(adapted.flatten(0, 1), adapted.mean(1)).square() / 3
    expected = F.cross_entropy(logits, answers) + 0.3 * F.cross_entropy(nearness, classes.sort().values)
    assert_close(loss_of(method, support, labels, query, answers), expected)


@pytest.mark.parametrize("shots", [2, 3])  # fewer vectors in a class than channels, and more
def test_frn_rebuilds_maps_as_scikit_learns_ridge_does(shots):
    method = unsettled("frn", orthogonality_weight=0.5)
    support, labels, query, answers = shuffled_task(method, shots)
    pools = [support[labels == label].view(-1, 10) / 10**0.5 for label in range(WAYS)]
    wanted, errors = query.view(-1, 10) / 10**0.5, []
    for pool in pools:
        ridge = Ridge(len(pool) / 10 * method.log_ridge.exp().item(), fit_intercept=False)
        rebuilt = method.log_gain.exp() * torch.as_tensor(ridge.fit(pool.T, wanted.T).predict(pool.T)).T
        errors.append((wanted - rebuilt).square().sum(1).view(len(query), 4).mean(1))
    logits = -method.log_sharpness.exp() * torch.stack(errors, 1)
    assert_same_softmax(logits_of(method, support, labels, query), logits)
    overlap = sum((a @ b.T).square().sum() for a, b in combinations(pools, 2)) / torch.cat(pools).norm() ** 4
    expected = F.cross_entropy(logits, answers) + 0.5 * overlap
    assert_close(loss_of(method, support, labels, query, answers), expected)


def fine_tuned(method, batches, kind):
    """A copy of the network, after a step of PyTorch's optimizer on each batch of (images, labels)."""
    net = nn.Sequential(copy.deepcopy(method.backbone), nn.Linear(8, WAYS).double())
    net[1].load_state_dict({"weight": method.head.weight.T, "bias": method.head.bias})
    options = {"betas": (0.0, 0.999), "eps": 1e-5} if kind == "adam" else {}
    optimizer = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[kind](net.parameters(), 0.002, **options)
    for images, labels in batches:
        optimizer.zero_grad()
        F.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net


@pytest.mark.parametrize("kind", ["adam", "sgd"])
def test_reptile_fine_tunes_and_moves_toward_the_mean_result(kind):
    method, (tasks, answers) = make("reptile", "frozen", inner_optimizer=kind, outer_step_size=0.7), sample()
    ends = []
    for task, logits in enumerate(method(tasks, [2])[0]):
        net = fine_tuned(method, [(tasks.support[task], tasks.labels[task])] * 2, kind)
        assert_close(logits, net(tasks.query[task]))
        labels = torch.cat([tasks.labels[task], answers[task]])
        batches = tasks.keys[task].argsort().repeat(2)[:15].split(5)  # the third goes round the 12 images
        net = fine_tuned(method, [(tasks.images[task, rows], labels[rows]) for rows in batches], kind)
        ends.append([*net[0].parameters(), net[1].weight.T, net[1].bias])
    pairs = zip(method.parameters(), *ends, strict=True)
    expected = [(start + 0.7 * ((one + other) / 2 - start)).detach() for start, one, other in pairs]
    optimizer, _ = method.build_optimizers(TrainSettings())
    method.losses(tasks, answers).by_stage.mean().backward()
    optimizer.step()
    assert_close(list(method.parameters()), expected, rtol=0, atol=1e-10)


def test_mtl_is_adam_on_scales_of_frozen_filters_under_a_descending_head():
    method, (tasks, answers) = make("mtl", "frozen", values={"train.backbone": "subset"}), sample()
    plain = copy.deepcopy(method)
    frozen = {name: p.detach() for name, p in plain.backbone.named_parameters() if p.dim() > 1}
    shapes = {name: (*p.shape[:2], 1, 1) if p.dim() == 4 else (len(p), 1) for name, p in frozen.items()}
    scales = {
        name: torch.ones(shape, dtype=torch.float64, requires_grad=True) for name, shape in shapes.items()
    }
    theirs = torch.optim.Adam([*scales.values(), *(p for p in plain.parameters() if p.requires_grad)], 0.01)
    ours = method.build_optimizers(TrainSettings(lr=0.01))

    def scaled():
        return {name: frozen[name] * scale for name, scale in scales.items()}

    for _ in range(2):
        for optimizer in (*ours, theirs):
            optimizer.zero_grad()
        method.losses(tasks, answers).by_stage.mean().backward()
        for images, labels, answer in zip(tasks.images, tasks.labels, answers, strict=True):
            support, query = torch.func.functional_call(plain.backbone, scaled(), images).split(len(labels))
            head = [plain.head.weight, plain.head.bias]
            for _ in range(3):
                loss = F.cross_entropy(support @ head[0] + head[1], labels)
                gradients = torch.autograd.grad(loss, head, create_graph=True)
                head = [part - 0.05 * gradient for part, gradient in zip(head, gradients, strict=True)]
            (F.cross_entropy(query @ head[0] + head[1], answer) / len(tasks)).backward()
        for optimizer in (*ours, theirs):
            optimizer.step()
    expected = plain.state_dict() | {f"backbone.{name}": weight for name, weight in scaled().items()}
    assert_close(method.state_dict(), expected)
    assert all((scale - 1).abs().max() > 0.01 for scale in scales.values())


def test_feats_own_dropout_follows_the_keys():
    method, (tasks, answers) = make("feat"), sample()
    first, again, other, none = (
        method.losses(Tasks(tasks.images, tasks.labels, WAYS, keys), answers).by_stage
        for keys in (tasks.keys, tasks.keys, tasks.keys + 1, None)
    )
    assert torch.equal(first, again) and (first != other).all() and (first != none).all()
    assert_close(make("feat", dropout=0).losses(tasks, answers).by_stage, none)
