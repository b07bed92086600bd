"""A user's scorer. A stored cache has a hash of the function's text, so do not edit it."""

import numpy as np


def reach(episode, power=2):
    return np.abs(episode.actions[:, 0]) ** power
