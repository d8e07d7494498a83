"""Each head against easyfsl, scikit-learn, or its paper's equations written for one task with autograd."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestCentroid

from benchmarks.heads import RIVALS, build_head, their_logits
from dist_msml.methods import METHODS
from dist_msml.methods.heads import Head

HEADS = [name for name, kind in METHODS.items() if issubclass(kind, Head)]
WAYS, FEATURES = 4, 24


def tasks(shots=3, queries=5, count=2, dtype=torch.float64):
    """Features that are positive and of unit length, and labels in another order in each task."""
    generator = torch.Generator().manual_seed(shots)
    means = torch.randn(count, WAYS, FEATURES, generator=generator, dtype=dtype)

    def draw(each):
        labels = torch.stack([torch.randperm(WAYS * each, generator=generator) % WAYS for _ in range(count)])
        noise = torch.randn(count, WAYS * each, FEATURES, generator=generator, dtype=dtype)
        return F.normalize(F.softplus(means.take_along_dim(labels[..., None], 1) + noise), dim=-1), labels

    return *draw(shots), draw(queries)[0]


def logits(name, support, labels, query, **keys):
    return build_head(name, FEATURES, **keys).classify(support, labels, query, WAYS, [1])[0]


def assert_same_logits(ours, theirs, atol=1e-9):
    """Up to a constant for each query, which no prediction or probability depends on."""
    torch.testing.assert_close(ours.log_softmax(-1), theirs.log_softmax(-1), atol=atol, rtol=0)


def each_task(reference, support, labels, query):
    members = F.one_hot(labels).to(support.dtype)
    return torch.stack([reference(*task) for task in zip(support, members, query, strict=True)])


def means_of(images, members):
    return members.T @ images / members.sum(0)[:, None]


def distances(images, prototypes):
    return (images[:, None] - prototypes).square().sum(-1)


def cosine(images, prototypes):
    return F.cosine_similarity(images[:, None], prototypes, dim=-1)


@pytest.mark.parametrize("shots", [1, 3])
@pytest.mark.parametrize("name", RIVALS)
def test_logits_equal_those_of_easyfsl(name, shots):
    rival = RIVALS[name]
    data = tasks(shots, dtype=torch.float32 if name == "laplacianshot" else torch.float64)  # theirs needs it
    # These two stop in easyfsl when a change falls below 1e-6, where ours go on.
    atol = 1e-4 if name in ("pt-map", "laplacianshot") else 1e-9
    theirs = their_logits(rival, rival.theirs(), *data)
    assert_same_logits(logits(name, *data, **rival.settings), theirs, atol)


@pytest.mark.parametrize("shots", [1, 5])
@pytest.mark.parametrize("c", METHODS["logistic"].search_space["C"])
def test_logistic_regression_reaches_the_optimum_of_scikit_learn(c, shots):
    def reference(support, members, query):
        model = LogisticRegression(alpha=1 / c, solver="newton-cg", tol=1e-10)
        return torch.from_numpy(model.fit(support, members.argmax(1)).decision_function(query))

    data = tasks(shots)
    assert_same_logits(logits("logistic", *data, C=c), each_task(reference, *data), 1e-3)


def test_simpleshot_is_the_nearest_centroid_after_centring_on_the_base_classes():
    (support, labels, query), base = tasks(queries=20), tasks(shots=7)[0][0]
    head = build_head("simpleshot", FEATURES).double()
    head.feature_transforms.fit(base, [len(base)])
    ours = head.from_features(support, labels, query, WAYS, [1])[0]
    support, query = (F.normalize(part - base.mean(0), dim=-1) for part in (support, query))
    for task in range(len(labels)):
        theirs = NearestCentroid().fit(support[task], labels[task]).predict(query[task])
        assert ours[task].argmax(-1).tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("name", "alpha"), [("tim", 1), ("alpha-tim", 1), ("alpha-tim", 5), ("alpha-tim", 0.5)]
)
def test_tim_descends_its_loss(name, alpha):
    weights = (0.1, 0.1) if name == "tim" else (1, 1)

    def entropy(p):
        return -(p * p.log()).sum(-1) if alpha == 1 else (1 - p.pow(alpha).sum(-1)) / (alpha - 1)

    def reference(support, members, query):
        prototypes = means_of(support, members).requires_grad_()
        adam = torch.optim.Adam([prototypes], 1e-3)
        for _ in range(30):
            known = F.cross_entropy(-7.5 * distances(support, prototypes), members)
            p = (-7.5 * distances(query, prototypes)).softmax(-1)
            adam.zero_grad()
            (weights[0] * known + weights[1] * entropy(p).mean() - entropy(p.mean(0))).backward()
            adam.step()
        return -7.5 * distances(query, prototypes.detach())

    data, keys = tasks(), {} if name == "tim" else {"alpha": alpha}
    assert_same_logits(logits(name, *data, steps=30, **keys), each_task(reference, *data), 1e-7)


def test_soft_kmeans_follows_its_equations():
    def reference(support, members, query):
        prototypes = means_of(support, members)
        for _ in range(10):
            shares = (-10 * distances(query, prototypes)).softmax(-1)
            prototypes = means_of(torch.cat([support, query]), torch.cat([members, shares]))
        return -10 * distances(query, prototypes)

    assert_same_logits(logits("soft-kmeans", *tasks()), each_task(reference, *tasks()))


@pytest.mark.parametrize("shift", ["always", "never"])
def test_bd_cspn_follows_its_equations(shift):
    def reference(support, members, query):
        query = query + (shift == "always") * (support.mean(0) - query.mean(0))
        start, prototypes = means_of(support, members), []
        confidence, guess = cosine(query, start).max(1)
        for way in range(WAYS):
            chosen = query[guess == way][confidence[guess == way].argsort(descending=True)[:3]]
            images = torch.cat([support[members[:, way] == 1], chosen])
            prototypes.append((10 * cosine(images, start)[:, way]).softmax(0) @ images)
        return 10 * cosine(query, torch.stack(prototypes))

    ours = logits("bd-cspn", *tasks(), pseudo_labels=3, shift=shift)
    assert_same_logits(ours, each_task(reference, *tasks()))


def test_pt_map_centres_the_support_and_the_queries_each_on_its_own_mean():
    support, labels, query = tasks()
    centred = [F.normalize(part - part.mean(1, keepdim=True), dim=-1) for part in (support, query)]
    expected = logits("pt-map", centred[0], labels, centred[1], centre_task=False)
    assert_same_logits(logits("pt-map", support, labels, query), expected)


@pytest.mark.parametrize("name", HEADS)
def test_a_head_says_truly_whether_it_is_transductive(name):
    (support, labels, query), head = tasks(), build_head(name, FEATURES)
    whole, fewer = (head.classify(support, labels, query[:, :q], WAYS, [1])[0, :, :9] for q in (20, 9))
    assert torch.allclose(whole, fewer) != head.transductive
    assert head.independent_queries != head.transductive
    assert_same_logits(head.classify(support[1:], labels[1:], query[1:], WAYS, [1])[0, :, :9], whole[1:])


@pytest.mark.parametrize("name", HEADS)
def test_logits_are_finite_on_equal_zero_and_far_apart_features(name):
    support, labels, query = tasks(shots=1, queries=1, count=3, dtype=torch.float32)
    support[0], query[0], support[1], query[1] = support[0, 0], support[0, 0], 0, 0
    support[2], query[2] = 100 * support[2], 100 * query[2]
    head = build_head(name, FEATURES, feature_length=None)
    assert head.from_features(support, labels, query, WAYS, [1]).isfinite().all()


@pytest.mark.parametrize("name", HEADS)
def test_the_search_space_holds_the_defaults_and_each_value_acts(name):
    data, head = tasks(queries=12), build_head(name, FEATURES)
    assert head.search_space
    for key, values in head.search_space.items():
        assert getattr(head.settings, key) in values
        found = [logits(name, *data, **{key: value}) for value in values]
        assert not any(one.equal(other) for one, other in itertools.combinations(found, 2)), key
