"""Packs of version 1 open whole, and are not packed again. test_released.py has real ones."""

import json
import shutil
from itertools import islice

import pyarrow as pa
import pytest
import torch
from builders import CAMERA, make_dataset, numbered, snapshot, video_file, write_video

import retime_nb as rt
from retime_nb.dataset.footage import Footage
from retime_nb.migrations.packs import fingerprints_v1


def set_version(folder, version):
    manifest = folder / "retime_pack.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": version}))


def rewrite_as_version_1(folder, dataset, form):
    set_version(folder, 1)
    for path in folder.glob("*.arrow"):
        file = pa.ipc.open_file(path.read_bytes())
        entries = json.loads(file.schema.metadata[b"entries"])
        for entry in entries:
            del entry["revision"]
            entry["fingerprint"] = fingerprints_v1(dataset.episode(entry["episode"]), CAMERA)[form]
        schema = file.schema.with_metadata({"entries": json.dumps(entries)})
        with pa.ipc.new_file(str(path), schema) as writer:
            for number in range(file.num_record_batches):
                writer.write_batch(file.get_batch(number))


@pytest.fixture(params=[0, 1], ids=["first form", "second form"])
def run(request, tmp_path):
    """A run with a pack of version 1, which holds its kept frames."""
    root = make_dataset(tmp_path / "numbers", (40, 31, 25))
    scores = rt.score(root, tmp_path / "scores", vision=False).path
    run = {"datasets": [root], "temporal_proposal_path": scores, "num_workers": 0}
    path = rt.pack(run, tmp_path / "pack", lossless=True).path
    rewrite_as_version_1(path, rt.open_dataset(root), request.param)
    return run | {"pack_path": path}


def pictures(run):
    return torch.cat([batch[CAMERA] for batch in islice(rt.cycle(rt.build_dataloader(run)), 12)])


def test_it_survives_a_copy_of_its_dataset_and_can_be_added_to(run, tmp_path, monkeypatch):
    path, (root,) = run["pack_path"], run["datasets"]
    copy = shutil.copytree(root, tmp_path / "a/numbers", copy_function=shutil.copy)
    before, from_video = snapshot(path), pictures(run | {"pack_path": None})
    assert torch.equal(pictures(run | {"datasets": [copy]}), from_video)
    assert snapshot(path) == before
    with monkeypatch.context() as patch:
        patch.setattr(Footage, "decode", None)
        assert rt.pack(run | {"datasets": [copy]}, path, lossless=True).episodes == 3

    # Of an episode's two batches, one of each version, the fuller one counts.
    assert rt.pack(run, path, lossless=True, all_frames=True).frames == 96
    monkeypatch.setattr(Footage, "decode", None)
    for dataset in (root, copy):
        assert torch.equal(pictures(run | {"datasets": [dataset]}), from_video)


def test_it_is_not_trusted_after_a_change(run):
    write_video(video_file(run["datasets"][0], 1), [numbered(7000 + row) for row in range(31)])
    with pytest.raises(rt.RetimeError, match="stale: of numbers, the episodes 1 have changed"):
        rt.build_dataloader(run)


def test_a_newer_version_is_refused(run):
    set_version(run["pack_path"], 3)
    with pytest.raises(rt.DataError, match="format version 3"):
        rt.build_dataloader(run)
    with pytest.raises(rt.DataError, match="format version 3"):
        rt.pack(run, run["pack_path"], lossless=True)
