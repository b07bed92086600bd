"""Beside a checkout of Isaac-GR00T N1.7. `make interop GR00T=…` runs this."""

import json

import numpy as np
import pytest
from builders import writable_copy
from gr00t.data import stats as gr00t_stats
from gr00t.data.types import (
    ActionConfig,
    ActionFormat,
    ActionRepresentation,
    ActionType,
    EmbodimentTag,
    ModalityConfig,
)

ARMS = ["left_arm", "right_arm"]
FILES = {"stats.json": [], "relative_stats.json": ["--relative", 16]}


@pytest.fixture
def root(real, retime, tmp_path):
    """A real dataset with both of our files."""
    root = writable_copy(real / "gr1_v20", tmp_path / "gr1")
    for name, flags in FILES.items():
        assert retime("stats", root, "--format", "gr00t", *flags, "-o", tmp_path / name).status == 0
        (tmp_path / name).replace(root / "meta" / name)
    return root


def contents(root):
    return {name: json.loads((root / "meta" / name).read_text()) for name in FILES}


def prepare_training(root, monkeypatch, horizon):
    joints = ActionConfig(ActionRepresentation.RELATIVE, ActionType.NON_EEF, ActionFormat.DEFAULT)
    modalities = {
        "state": ModalityConfig([0], ARMS),
        "action": ModalityConfig(list(range(horizon)), ARMS, action_configs=[joints] * 2),
    }
    monkeypatch.setitem(gr00t_stats.MODALITY_CONFIGS, "new_embodiment", modalities)
    gr00t_stats.main(root, EmbodimentTag.NEW_EMBODIMENT)


def test_it_keeps_our_files_unless_its_horizon_is_another(root, monkeypatch):
    ours = contents(root)
    prepare_training(root, monkeypatch, horizon=16)
    for name, kept in contents(root).items():  # it drops the columns that are no floats
        assert kept.keys() == {"__fingerprints__", *ours[name]["__fingerprints__"]}
        assert kept == {key: ours[name][key] for key in kept}
    prepare_training(root, monkeypatch, horizon=4)
    assert len(contents(root)["relative_stats.json"]["left_arm"]["mean"]) == 4


def test_it_would_measure_the_same(root, monkeypatch):
    ours = contents(root)
    for name in FILES:
        (root / "meta" / name).unlink()
    prepare_training(root, monkeypatch, horizon=16)
    for name, theirs in contents(root).items():
        assert theirs.pop("__fingerprints__").items() <= ours[name]["__fingerprints__"].items()
        for key, summary in theirs.items():
            for statistic, values in summary.items():
                np.testing.assert_allclose(ours[name][key][statistic], values, atol=1e-4)
