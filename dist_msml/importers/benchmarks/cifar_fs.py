"""CIFAR-FS: CIFAR-100 (Krizhevsky), under the split of Bertinetto et al."""

from dist_msml.importers.benchmarks.benchmark import Benchmark, Protocol, by_lists

TRAIN = """
apple aquarium_fish bear bee bottle bowl boy bridge bus can castle caterpillar chair clock cloud
cockroach couch cup dinosaur dolphin elephant forest girl hamster house kangaroo keyboard lawn_mower
lion lizard lobster mountain mouse mushroom oak_tree orange orchid palm_tree pear pine_tree plate
porcupine possum rabbit raccoon ray road seal shrew skunk skyscraper snake spider squirrel streetcar
sunflower tank tiger train trout tulip turtle willow_tree wolf
"""
VAL = """
beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter sea
shark television tractor
"""
TEST = """
baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper
table telephone wardrobe whale woman worm
"""

BENCHMARK = Benchmark(
    name="cifar-fs",
    terms="CIFAR-100 is by Alex Krizhevsky, who asks that you cite his technical report of 2009.",
    files={"https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"},
    sizes=(64, 16, 20),
    images=60_000,
    expects="named as in CIFAR-100, such as aquarium_fish",
    place=by_lists(train=TRAIN, val=VAL, test=TEST),
    protocol=Protocol(image_size=32),
)
