"""The head and its cross-validation, on features drawn from known distributions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.covariance import empirical_covariance

from benchmarks.fit import calibration_error
from dist_msml.fitting.cross_validation import CrossValidation
from dist_msml.fitting.estimate import estimate
from dist_msml.fitting.folds import ALWAYS_TRAINED_ON, deal, near_duplicates
from dist_msml.fitting.whitened_means import CENTRING, PRIOR_IMAGES, whitened_means


def draw(seed, counts, signal=0.5, width=32):
    """A function that gives images of the same classes, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    centres = signal * torch.randn(len(counts), width, generator=generator)

    def sample(counts):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        return centres[labels] + torch.randn(len(labels), width, generator=generator), labels

    return sample(counts), sample([200] * len(counts))


def validated(features, labels, detail=None):
    groups = near_duplicates(features, labels, np.zeros(len(labels), np.uint64))
    views = [features] if detail is None else [features, detail]
    outcome = CrossValidation(views, labels, groups, deal(groups, labels.numpy(), groups < 0)).run()
    return outcome, estimate(outcome.held_out, labels.numpy(), groups, range(int(labels.max()) + 1))


def logits_of(outcome, features):
    return F.normalize(features) @ outcome.head.weight + outcome.head.bias


@pytest.mark.parametrize("shots", [4, 30])  # fewer and more residuals than features
def test_the_head_is_discriminant_analysis_with_a_ridge(shots):
    (rows, labels), _ = draw(0, [shots] * 3)
    (head,) = whitened_means(rows, labels, 3, [0.02])
    means = rows.view(3, shots, -1).mean(1)
    scatter = len(rows) * empirical_covariance((rows - means[labels]).numpy(), assume_centered=True)
    ridge = 0.02 * scatter.trace() * (1 + PRIOR_IMAGES / (len(rows) - 3))
    expected = np.linalg.solve(scatter + ridge * np.eye(32), (means - CENTRING * means.mean(0)).T.numpy())
    assert F.cosine_similarity(head.weight.double(), torch.from_numpy(expected), 0).min() > 1 - 1e-6


def test_small_classes_are_found_about_as_often_as_large_ones():
    recalls = []
    for seed in range(10):
        labelled, (fresh, answers) = draw(seed, [3, 3, 60, 60], signal=0.7)
        recalls.append(
            (logits_of(validated(*labelled)[0], fresh).argmax(1) == answers).view(2, -1).float().mean(1)
        )
    small, large = torch.stack(recalls).mean(0)
    assert small > 0.8 * large


@pytest.mark.parametrize("shots", [2, 5, 20])
def test_the_interval_covers_and_probabilities_and_threshold_mean_what_they_say(shots):
    covered, errors, gaps, kept = [], [], [], []
    for seed in range(60):
        labelled, (fresh, answers) = draw(seed, [shots] * 8)
        outcome, found = validated(*labelled)
        logits = logits_of(outcome, fresh)
        covered.append(
            found["interval"][0] <= 100 * (logits.argmax(1) == answers).float().mean() <= found["interval"][1]
        )
        errors.append(calibration_error(logits.softmax(1), answers, torch.full([len(fresh)], 1 / len(fresh))))
        gaps.append(logits.softmax(1).amax(1).mean() - (logits.argmax(1) == answers).float().mean())
        kept.append((logits.amax(1) >= outcome.threshold).float().mean())
    assert np.mean(covered) >= 0.9
    assert abs(np.mean(gaps)) < 0.02 or shots < 5
    # Forty images tell an accuracy of 75% only to within 7 points, and no temperature can do better.
    assert np.mean(errors) < 6 or shots < 20
    assert 0.92 < np.mean(kept) < 0.99


def test_choosing_does_not_flatter_labels_that_mean_nothing():
    found = []
    for seed in range(60):
        (features, labels), _ = draw(seed, [10, 10], signal=0)
        found.append(validated(features.abs(), labels, detail=draw(100 + seed, [10, 10], signal=0)[0][0])[1])
    assert np.mean([one["accuracy"] for one in found]) < 54


def test_the_view_that_tells_the_classes_apart_is_chosen():
    (useful, labels), (useless, _) = draw(0, [20] * 5)[0], draw(1, [20] * 5, signal=0)[0]
    assert validated(useful, labels, useless)[0].choice.detail_weight == 0
    assert validated(useless, labels, useful)[0].choice.detail_weight > 1


def test_near_duplicates_stay_in_one_fold_and_count_once():
    (features, labels), _ = draw(0, [8] * 4, signal=0, width=256)
    torch.manual_seed(0)
    found = validated(features.repeat(3, 1) + 0.1 * torch.randn(96, 256), labels.repeat(3))[1]
    assert (found["images"], found["distinct_images"]) == (96, 32)
    assert found["interval"][0] <= 25 and found["accuracy"] < 45


def test_a_class_of_one_image_is_always_trained_on_and_widens_the_interval():
    (features, labels), _ = draw(0, [1, 10, 10], signal=2)
    assert deal(np.arange(21), labels.numpy(), np.zeros(21, bool))[0] == ALWAYS_TRAINED_ON
    found, without = validated(features, labels)[1], validated(features[1:], labels[1:] - 1)[1]
    assert found["recall"] == {"0": None, "1": 100, "2": 100}
    assert found["interval"][0] < without["interval"][0]
    assert "1 class(es) have no two different images" in found["note"]


def test_one_image_each_gives_a_classifier_and_no_estimate():
    (features, labels), _ = draw(0, [1, 1], signal=2)
    outcome, found = validated(features, labels)
    assert logits_of(outcome, features).argmax(1).tolist() == [0, 1]
    assert found["accuracy"] is found["interval"] is None
    assert "too few images" in found["note"]


@pytest.mark.parametrize("counts", [[2, 2], [20, 1, 1, 1]])
def test_too_few_held_out_images_give_no_threshold(counts):
    outcome, found = validated(*draw(0, counts, signal=1)[0])
    assert np.isnan(outcome.threshold)
    assert (found["balanced_accuracy"] is None) == (1 in counts)
