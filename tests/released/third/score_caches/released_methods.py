"""The methods behind these caches. ReTime at b96caab wrote each with, in a copy of ../../stored:

rt.score(rt.open_dataset("data/arm", episodes=[0, 1]), name, method=f"released_methods:{name}")
"""

import numpy as np

import retime_nb as rt

WEIGHTS = np.arange(7)


def weighted(episode):
    return episode.actions @ WEIGHTS


class Fitted(rt.Method):
    def fit(self, dataset):
        return max(len(episode) for episode in dataset)

    def score(self, episode, fit):
        return np.arange(len(episode)) / fit


class Versioned(Fitted):
    def fingerprint(self):
        return "version 1"
