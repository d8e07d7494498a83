"""Methods as a user might write them. Both let the queries of a task affect each other."""

from dist_msml.methods import FeatureMethod, Method
from dist_msml.methods.base import cosine_to_means


def centred_cosine(support, labels, query, ways):
    centre = (support.sum(1, keepdim=True) + query.sum(1, keepdim=True)) / (support.shape[1] + query.shape[1])
    return 5 * cosine_to_means(support - centre, labels, query - centre, ways)[None]


class CentredOnQueries(FeatureMethod):
    def classify(self, support, labels, query, ways, stages):
        return centred_cosine(support, labels, query, ways)


class WholeTask(Method):
    def forward(self, tasks, stages):
        support, query = self.backbone.embed(tasks)
        return centred_cosine(support, tasks.labels, query, tasks.ways)
