"""Encoding leaves the calling thread as it was. Only root could make it real-time."""

import os

import numpy as np

from retime_nb.conversion.video import Encoding, encode_video


def test_encoding_keeps_the_threads_priority(tmp_path):
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
    encode_video(tmp_path / "a.mp4", np.zeros((3, 64, 64, 3), np.uint8), 10, Encoding("av1"))
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
