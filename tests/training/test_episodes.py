import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_msml.core.streams import Stream, choose, uniforms
from dist_msml.core.world import World
from dist_msml.data.augment import DRAWS, Transform, rotate
from dist_msml.data.dataset import open_dataset
from dist_msml.data.episodes import Episodes
from dist_msml.data.pool import Pool
from dist_msml.data.training_episodes import TrainingEpisodes
from dist_msml.settings import AugmentSettings, DataSettings, EpisodeSettings, TrainSettings

CPU = torch.device("cpu")


def data_settings(size, resize, channels=1):
    return DataSettings(
        size=size, resize=resize, channels=channels, interpolation="bilinear", mean=[0], std=[1]
    )


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.integers(2, 6),
    st.integers(1, 4),
    st.integers(1, 4),
    st.lists(st.integers(8, 30), min_size=6, max_size=9),
)
def test_an_episode_has_distinct_images_of_distinct_classes(ways, shots, queries, counts):
    episodes = Episodes(
        np.array(counts), EpisodeSettings(ways=ways, shots=shots, queries=queries), 1, Stream.TRAIN
    )
    owner = np.repeat(np.arange(len(counts)), counts)
    for rows, labels, _ in zip(*episodes.draw(range(10)), strict=True):
        assert len(set(rows)) == ways * (shots + queries)
        assert len(set(owner[rows])) == len(set(zip(owner[rows], labels, strict=True))) == ways


@pytest.mark.parametrize(("ways", "fewest"), [(5, 1), (12, 2)])
def test_a_share_of_the_tasks_is_drawn_from_related_classes(ways, fewest):
    counts, shape, families = np.full(200, 4), EpisodeSettings(ways=ways, queries=1), np.arange(200) % 25
    episodes = TrainingEpisodes(counts, families, shape, 0, TrainSettings(related=0.25))
    classes = episodes.draw(range(2000)).rows[:, :ways] // 4
    ordinary = Episodes(counts, shape, 0, Stream.TRAIN).draw(range(2000)).rows[:, :ways] // 4
    related = np.array([len(set(row)) == fewest for row in families[classes]])
    assert 440 < related.sum() < 560
    assert all(len(set(row)) == ways for row in classes)
    assert set(families[classes[related]].ravel()) == set(families)
    assert (classes[~related] == ordinary[~related]).all()


def test_training_may_keep_to_the_first_images_of_each_class():
    settings, shape = TrainSettings(images_per_class=6), EpisodeSettings(queries=2)
    rows = TrainingEpisodes(np.full(8, 50), range(8), shape, 0, settings).draw(range(200)).rows
    assert set(rows.ravel()) == {50 * label + image for label in range(8) for image in range(6)}


def test_uneven_training_tasks_include_queries_of_one_class():
    episodes = TrainingEpisodes(np.full(8, 90), range(8), EpisodeSettings(), 0, TrainSettings(), uneven=True)
    largest = np.array([np.bincount(row).max() for row in episodes.draw(range(800)).labels[:, 5:]])
    assert 30 < (largest == 75).sum() < 70
    assert np.median(largest) > 25


def test_every_ordered_choice_is_equally_likely():
    picks = choose(np.random.default_rng(0).random((60_000, 3)), 5)
    _, counts = np.unique(picks, axis=0, return_counts=True)
    assert len(counts) == 5 * 4 * 3
    assert ((counts - 1000) ** 2 / 1000).sum() < 98.3  # chi-squared, 59 degrees of freedom, p = 0.001


def test_an_episode_depends_on_the_seed_and_its_index_alone():
    def rows(seed, stream, indices):
        return Episodes(np.full(30, 20), EpisodeSettings(), seed, stream).draw(indices).rows

    assert (rows(3, Stream.TRAIN, [7]) == rows(3, Stream.TRAIN, range(5, 9))[2]).all()
    assert (rows(3, Stream.TRAIN, [7]) != rows(4, Stream.TRAIN, [7])).any()
    assert (rows(3, Stream.TRAIN, [7]) != rows(3, Stream.VAL, [7])).any()


@pytest.mark.parametrize(("tasks", "ranks"), [(8, 1), (8, 3), (1, 8), (5, 5)])
def test_ranks_share_the_tasks_without_overlap(tasks, ranks):
    shares = [World(CPU, rank=rank, size=ranks).share(range(40, 40 + tasks)) for rank in range(ranks)]
    assert [task for share in shares for task in share] == list(range(40, 40 + tasks))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_windows_give_the_images_that_a_resident_pool_gives():
    whole, small = (
        Pool(open_dataset("synthetic"), ["train", "val"], data_settings(16, 16), budget, CPU)
        for budget in (10**9, 10**5)
    )
    assert whole.fits and not small.fits
    batches = [*np.random.default_rng(0).integers(len(whole), size=(30, 2, 40)), np.empty((0, 40), int)]
    for one, other, rows in zip(whole.stream(batches), small.stream(batches), batches, strict=True):
        assert one.shape == (*rows.shape, 16, 16, 1)
        assert torch.equal(one, other)


def test_a_pool_reads_no_further_ahead_than_its_budget():
    pool = Pool(open_dataset("synthetic"), ["train"], data_settings(16, 16), 600_000, CPU)
    asked = []

    def batches():
        for index in range(30):
            asked.append(index)
            yield np.arange(400)

    for used, _ in enumerate(pool.stream(batches())):
        assert (len(asked) - 1 - used) * 400 * 256 <= 600_000  # the last one asked for is not read yet


def test_a_test_image_is_the_centre_normalised():
    images = torch.randint(256, (2, 3, 12, 12, 3), dtype=torch.uint8)
    data = data_settings(8, 12, 3).model_copy(update={"mean": [0.1, 0.2, 0.3], "std": [0.5]})
    expected = (images[:, :, 2:10, 2:10] / 255 - torch.tensor([0.1, 0.2, 0.3])) / 0.5
    torch.testing.assert_close(Transform(data, CPU)(images), expected.movedim(-1, 2))


def test_an_image_is_augmented_alike_in_any_batch():
    augment = AugmentSettings(area=0.5, flip=True, rotate=20, shift=0.1, colour=0.3)
    transform = Transform(data_settings(8, 12, 3), CPU, augment)
    images = torch.randint(256, (1, 6, 12, 12, 3), dtype=torch.uint8).expand(4, -1, -1, -1, -1)
    together = transform(images, transform.noise(uniforms(0, Stream.TRAIN_NOISE, range(4), 6, DRAWS)))
    alone = transform(images[2:3], transform.noise(uniforms(0, Stream.TRAIN_NOISE, [2], 6, DRAWS)))
    torch.testing.assert_close(together[2:3], alone)
    assert not torch.allclose(together[1], together[2], atol=0.01)


def test_flipping_mirrors_about_half_of_the_images():
    image = torch.randint(256, (1, 8, 8, 1), dtype=torch.uint8)
    transform = Transform(data_settings(8, 8), CPU, AugmentSettings(flip=True))
    results = transform(
        image.expand(200, -1, -1, -1), transform.noise(np.random.default_rng(0).random((200, DRAWS)))
    )
    same, mirrored = (
        ((results - view).abs().amax((1, 2, 3)) < 1e-4)
        for view in (transform(image), transform(image).flip(-1))
    )
    assert (same ^ mirrored).all()
    assert 70 < mirrored.sum() < 130


def test_a_class_is_turned_as_one_whatever_the_batch():
    shape = EpisodeSettings(ways=4, shots=2, queries=3)
    episodes = TrainingEpisodes(np.full(9, 7), range(9), shape, 0, TrainSettings())
    labels = episodes.draw(range(50)).labels
    turns = episodes.rotations(range(50), labels)
    assert np.array_equal(turns, np.take_along_axis(turns[:, :8:2], labels, 1))
    assert set(turns.ravel()) == {1, 2, 3} and (turns[:, 0] != turns[:, 2]).any()
    assert np.array_equal(episodes.rotations([7], labels[7:8]), turns[7:8])
    images = torch.randint(256, (2, 20, 5, 5, 3), dtype=torch.uint8)
    turned = rotate(images, turns[:2])
    for place in np.ndindex(2, 20):
        assert np.array_equal(turned[place], np.rot90(images[place].numpy(), turns[place]))


def test_autocast_leaves_augmentation_alone():
    transform = Transform(data_settings(80, 92, 3), CPU, AugmentSettings(area=0.5, rotate=10, colour=0.2))
    images = torch.randint(256, (2, 92, 92, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    noise = transform.noise(uniforms(0, Stream.TRAIN_NOISE, [0], 2, DRAWS)[0])
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = transform(images, noise)
    assert torch.equal(under_autocast, transform(images, noise))
