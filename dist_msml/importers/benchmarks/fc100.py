"""FC100: CIFAR-100 (Krizhevsky), split by superclass as by Oreshkin et al."""

from dataclasses import replace

from dist_msml.importers.benchmarks import cifar_fs
from dist_msml.importers.benchmarks.benchmark import by_lists

TRAIN = """
apple aquarium_fish bed bicycle bottle bowl bridge bus can castle chair clock cloud couch crocodile
cup dinosaur flatfish forest house keyboard lamp lawn_mower lizard maple_tree motorcycle mountain
mushroom oak_tree orange orchid palm_tree pear pickup_truck pine_tree plain plate poppy ray road
rocket rose sea shark skyscraper snake streetcar sunflower sweet_pepper table tank telephone
television tractor train trout tulip turtle wardrobe willow_tree
"""
VAL = """
bear camel cattle chimpanzee crab elephant hamster kangaroo leopard lion lobster mouse rabbit shrew
snail spider squirrel tiger wolf worm
"""
TEST = """
baby beaver bee beetle boy butterfly caterpillar cockroach dolphin fox girl man otter porcupine
possum raccoon seal skunk whale woman
"""

BENCHMARK = replace(
    cifar_fs.BENCHMARK, name="fc100", sizes=(60, 20, 20), place=by_lists(train=TRAIN, val=VAL, test=TEST)
)
