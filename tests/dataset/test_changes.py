"""Each way in which a dataset can change, against each stored result.

A result is *kept* as it is, *redone* so that it equals a new one, or *refused*. It is never stale.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest
from builders import (
    actions_of,
    data_file,
    edit_columns,
    make_dataset,
    numbered,
    snapshot,
    video_file,
    write_video,
)

import retime_nb as rt
from retime_nb.conversion.inventory import INVENTORY
from retime_nb.formats import locating
from retime_nb.loading import dataset as loading

CHANGES = ["nothing", "touched", "rows", "video", "file names", "reader", "edits", "options"]
CHANGES += ["shift"]
TABLE = """
score cache     kept  kept  redone   kept     redone   redone   redone   refused  kept
statistics      kept  kept  redone   redone   redone   redone   redone   redone   redone
curate folder   kept  kept  redone   redone   redone   redone   kept     redone   kept
edit list       kept  kept  refused  kept     kept     refused  kept     kept     kept
conversion      kept  kept  refused  refused  refused  refused  refused  refused  refused
updated copy    kept  kept  redone   redone   redone   redone   redone   redone   redone
pack            kept  kept  kept     refused  refused  kept     refused  kept     refused
manifest        kept  kept  refused  refused  refused  refused  refused  refused  refused
sampler state   kept  kept  refused  kept     refused  refused  refused  refused  kept
normalization   kept  kept  redone   kept     redone   redone   redone   redone   kept
copy of rows    kept  kept  redone   redone   redone   redone   redone   redone   redone
"""
EXPECTED = {
    (line[:16].strip(), change): outcome
    for line in TABLE.strip().splitlines()
    for change, outcome in zip(CHANGES, line[16:].split(), strict=True)
}
LENGTHS = 30, 30, 36

READER = """
import numpy as np
import retime_nb as rt
from lab_units import SCALE

@rt.register_reader
class LabReader(rt.Reader):
    format, fps = "Lab", 10

    @classmethod
    def recognizes(cls, path):
        return any(path.glob("take_*.npz"))

    def __init__(self, root):
        self.root = root
        self.declared_lengths = dict.fromkeys(range(len(list(root.glob("take_*.npz")))))
        self.features = {
            "action": rt.Feature("float32", (7,)),
            "top": rt.Feature("image", (64, 64, 3)),
        }

    def column(self, episode, key):
        with np.load(self.root / f"take_{episode}.npz") as arrays:
            return arrays[key] * SCALE if key == "action" else arrays[key]
"""


@dataclass
class Source:
    path: Path
    edits: Path
    options: dict = field(default_factory=dict)

    def entry(self, with_edits=True):
        edits = {"edits": str(self.edits)} if with_edits else {}
        return {"path": str(self.path)} | edits | self.options

    def open(self, with_edits=True):
        return rt.open_dataset(**self.entry(with_edits))

    def loader(self, **config):
        run = {"datasets": [self.entry()], "num_workers": 0, "per_device_batch_size": 48}
        return rt.build_dataloader(run | config)


def write_lab_format(folder):
    (folder / "lab_reader.py").write_text(READER)
    (folder / "lab_units.py").write_text("SCALE = 1\n")
    (folder / "takes").mkdir()
    for id, length in enumerate(LENGTHS):
        frames = [numbered(1000 * id + row) for row in range(length)]
        np.savez(folder / f"takes/take_{id}.npz", action=actions_of(id, length), top=frames)
    return folder / "takes"


def import_lab_reader():
    for name in ("lab_reader", "lab_units"):
        sys.modules.pop(name, None)
    importlib.invalidate_caches()
    importlib.import_module("lab_reader")


def exchange(one, other):
    spare = one.rename(one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


def apply(change, source):
    root = source.path
    if change == "touched":
        for path in root.rglob("*.*"):
            os.utime(path)
    elif change == "rows":
        edit_columns(data_file(root, 1), action=lambda rows: (np.array(rows) * 2).tolist())
    elif change == "video":
        write_video(video_file(root, 1), [numbered(7 * row) for row in range(LENGTHS[1])])
    elif change == "file names":
        exchange(data_file(root, 0), data_file(root, 1))
        exchange(video_file(root, 0), video_file(root, 1))
    elif change == "reader":
        (root.parent / "lab_units.py").write_text("SCALE = 57.3\n")
        import_lab_reader()
    elif change == "edits":  # as many frames are left as before
        source.edits.write_text(json.dumps({"episodes": {1: {"cut": [[25, 30]]}}}))
    elif change == "shift":  # the rows that it leaves without a picture were cut already
        entry = {"cut": [[0, 5]], "shift": {"top": -2}}
        source.edits.write_text(json.dumps({"episodes": {1: entry}}))
    elif change == "options":
        source.options = {"action_keys": ["action", "timestamp"]}


def first_batch(loader):
    return {key: np.asarray(values).tolist() for key, values in next(iter(loader)).items()}


def score_cache(source, folder):
    cache = rt.score(source.open(), folder, vision=False)
    return {key: record.scores.tolist() for key, record in cache.items()}


def statistics(source, folder):
    stats = rt.compute_stats(source.open(), work_dir=folder)
    return {key: summary["mean"].tolist() for key, summary in stats.items()}


def curate_folder(source, folder):
    return dict(rt.curate(source.open(with_edits=False), work_dir=folder))


def edit_list(source, folder):
    if not folder.exists():
        rt.curate(source.open(with_edits=False), strength=0).save(folder / "edits.yaml")
    return rt.open_dataset(**source.entry() | {"edits": folder / "edits.yaml"}).episode_ids


def conversion(source, folder):
    copy = rt.convert(source.open(), folder, "zarr")
    return [episode.actions.tolist() for episode in rt.open_dataset(copy.path)]


def updated_copy(source, folder):
    copy = rt.convert(source.open(), folder, "lerobot-v2.1", update=True)
    return (copy.path / INVENTORY).read_bytes()  # it has a checksum of every file


def pack(source, folder):
    if not folder.exists():
        rt.pack({"datasets": [source.entry()]}, folder, lossless=True)
    return first_batch(source.loader(pack_path=folder))


def manifest(source, folder):
    folder.mkdir(exist_ok=True)
    return first_batch(source.loader(valid_anchor_manifest_path=folder / "manifest.json"))


def sampler_state(source, folder):
    loader = source.loader()
    if not folder.exists():
        folder.mkdir()
        (folder / "state.json").write_text(json.dumps(loader.state_dict()))
    loader.load_state_dict(json.loads((folder / "state.json").read_text()))
    return first_batch(loader)


def normalization(source, folder):
    return first_batch(source.loader(normalize={"action": "mean_std"}))["action"]


def copy_of_rows(source, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "MEMORY_BYTES", 64)
        return first_batch(source.loader())


def results_in(folder):
    """The files that hold results, and not a job's status, its settings or its locks."""
    suffixes = ".jsonl", ".arrow", ".gz"
    return {name: content for name, content in snapshot(folder).items() if name.suffix in suffixes}


@pytest.mark.parametrize(("kind", "change"), EXPECTED)
def test_no_result_is_stale(kind, change, tmp_path, monkeypatch):
    warnings.simplefilter("ignore", rt.RetimeWarning)
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "cache"))
    if change == "reader":
        root = write_lab_format(tmp_path)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv(locating.READERS_VARIABLE, "")
        monkeypatch.setattr(locating, "_registered", {})
        import_lab_reader()
    else:
        root = make_dataset(tmp_path / "takes", LENGTHS)
    source = Source(root, tmp_path / "edits.json")
    source.edits.write_text(json.dumps({"episodes": {1: {"cut": [[0, 5]]}}}))
    use, folder = globals()[kind.replace(" ", "_")], tmp_path / "stored"
    before = use(source, folder)
    stored = results_in(folder)

    apply(change, source)
    source.edits.touch()  # its numbers are meant for the episodes as they are now
    if EXPECTED[kind, change] == "refused":
        with pytest.raises(rt.RetimeError, match=r"other |stale"):
            use(source, folder)
        assert results_in(folder) == stored
        return
    after = use(source, folder)
    is_redone = results_in(folder) != stored if folder.exists() else after != before
    assert is_redone == (EXPECTED[kind, change] == "redone")
    monkeypatch.setenv("RETIME_CACHE_DIR", str(tmp_path / "empty cache"))
    assert after == use(source, tmp_path / "new")


def test_a_corrected_reader_is_normalized_anew_in_the_next_program(tmp_path):
    write_lab_format(tmp_path)
    program = """
import lab_reader, retime_nb as rt
run = {"datasets": ["takes"], "normalize": {"action": "mean_std"}, "num_workers": 0}
batch = next(iter(rt.build_dataloader(run | {"per_device_batch_size": 96, "image_size": 8})))
print(float(batch["action"].std(0).mean()), rt.open_dataset("takes").stamp())
"""

    def spread_and_stamp():
        command = [sys.executable, "-B", "-c", program]
        spread, stamp = subprocess.check_output(command, cwd=tmp_path, text=True).split()
        assert float(spread) == pytest.approx(1, abs=0.1)
        return stamp

    first = spread_and_stamp()
    assert spread_and_stamp() == first
    (tmp_path / "lab_units.py").write_text("SCALE = 57.3\n")
    assert spread_and_stamp() != first


def test_episodes_of_other_lengths_that_exchange_names_are_loaded_rightly(tmp_path):
    root = make_dataset(tmp_path / "takes", (20, 60), camera=None)
    run = {"datasets": [root], "num_workers": 0, "per_device_batch_size": 64}
    first_batch(rt.build_dataloader(run))
    exchange(data_file(root, 0), data_file(root, 1))
    batch = first_batch(rt.build_dataloader(run))
    actions = actions_of(1, 60), actions_of(0, 20)
    drawn = zip(batch["episode_index"], batch["frame_index"], strict=True)
    assert batch["action"] == [actions[id][frame].tolist() for id, frame in drawn]


def test_a_stamp_from_before_a_change_is_never_taken_for_one_after_it(tmp_path):
    root = make_dataset(tmp_path / "takes", camera=None)
    opened_before = rt.open_dataset(root)
    assert opened_before.stamp() == rt.open_dataset(root).stamp()
    while (root / "meta/tasks.jsonl").stat().st_ctime_ns <= opened_before.opened_ns:
        shutil.copy(root / "meta/episodes.jsonl", root / "meta/tasks.jsonl")
    assert opened_before.stamp() != rt.open_dataset(root).stamp()
