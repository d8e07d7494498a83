"""From a collection of labelled images to a classifier, with an estimate of how good it is."""
