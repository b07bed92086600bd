"""What the launchers, openpi's sampler and its ranges do without the trainers themselves."""

import json
from itertools import islice

import numpy as np
import pytest
from builders import make_dataset

import retime_nb as rt
from retime_nb.demo.other_formats import example_droid


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("trainers") / "arm", camera=None)


def test_a_config_takes_an_open_dataset(root):
    dataset = rt.open_dataset(root, exclude_episodes=[1])
    for entry in (dataset, {"path": dataset, "weight": 2}):
        plan = rt.DrawPlan.from_config({"datasets": [entry]})
        assert plan.required_episodes(100) == {"arm": [0, 2]}


def test_the_loader_tells_its_batch_size(root):
    loader = rt.build_dataloader({"datasets": [root], "per_device_batch_size": 5, "num_workers": 0})
    assert loader.batch_size == 5 == len(next(iter(loader))["action"])


@pytest.mark.parametrize("processes", [1, 2, 3, 6])
def test_openpi_sees_the_same_frames_on_any_number_of_processes(root, processes):
    run, steps = {"datasets": [root]}, 30  # past the end of an epoch
    samplers = [rt.OpenPiSampler(run, 6, 4, rank=r, world_size=processes) for r in range(processes)]
    rows = [np.reshape(list(islice(own, steps * 6 // processes)), (steps, -1)) for own in samplers]
    draws = rt.DrawPlan.from_config(run).draws(np.arange(4 * 6, (4 + steps) * 6))
    assert np.array_equal(
        np.hstack(rows).ravel(), np.array([0, 20, 51])[draws.episode] + draws.frame
    )


def test_openpis_sampler_follows_cuts_and_drops_and_refuses_the_rest(root, tmp_path):
    (edits := tmp_path / "e.yaml").write_text("episodes: {0: {drop: true}, 2: {cut: [0, 20]}}")
    sampler = rt.OpenPiSampler({"datasets": [{"path": root, "edits": edits}]}, 4)
    assert sorted(islice(sampler, 36)) == [*range(20, 51), *range(71, 76)]
    edits.write_text("episodes: {0: {task: wave}}")
    with pytest.raises(rt.UsageError, match="retime convert --edits"):
        rt.OpenPiSampler({"datasets": [{"path": root, "edits": edits}]}, 4)
    with pytest.raises(rt.UsageError, match="must divide"):
        rt.OpenPiSampler({"datasets": [root]}, 4, world_size=3)
    with pytest.raises(rt.UsageError, match="normalize is set"):
        rt.OpenPiSampler({"datasets": [root], "normalize": {"action": "min_max"}}, 4)


def test_trace_follows_a_config_to_the_run_that_was_made_of_it(root, retime, tmp_path):
    def frames(*flags):
        done = retime("trace", config, "--step", 3, "--json", *flags)
        return [draw["frame"] for draw in json.loads(done.out)["draws"]], done.err

    run = {"datasets": [{"path": str(root), "episodes": [0]}], "output_dir": str(tmp_path / "run")}
    (config := tmp_path / "run.yaml").write_text(json.dumps(run))
    as_written, note = frames()
    assert "assumes seed 42 and per_device_batch_size 16" in note
    assert frames()[0] == as_written != (used := list(islice(rt.OpenPiSampler(config, 4), 12, 16)))
    assert frames()[0] == used and frames("--as-written")[0] == as_written


@pytest.mark.parametrize("command", ["lerobot-train", "starvla-train"])
def test_a_launcher_says_what_it_needs(retime, command):
    done = retime(command, "--seed=3")
    assert done.status == 1 and "This needs" in done.err


def test_droid_ranges_go_both_ways(retime, tmp_path):
    droid, theirs, edits, ours = (
        rt.open_dataset(example_droid()),
        *(tmp_path / n for n in ("a.json", "e.yaml", "b.json")),
    )
    keys = ["{recording_folderpath}--{file_path}".format(**own.metadata) for own in droid]
    ranges = {
        keys[0]: [[2, 6], [4, 8], [11, 999]],
        keys[1]: [],
        keys[2]: [[0, 5], [9, 3]],
        "other": [],
    }
    theirs.write_text(json.dumps(ranges))
    assert retime("import-ranges", droid.path, theirs, "-o", edits).status == 0
    edited, end = rt.open_dataset(droid.path, edits=edits), len(droid.episode(0))
    assert np.array_equal(edited.episode(2).actions, droid.episode(2).actions[:5])

    assert retime("export-ranges", droid.path, "--edits", edits, "-o", ours).status == 0
    assert json.loads(ours.read_text()) == {keys[0]: [[2, 8], [11, end]], keys[2]: [[0, 5]]}
    retime("export-ranges", droid.path, "--edits", edits, "-o", ours, "--trim", 5)
    assert json.loads(ours.read_text()) == {keys[0]: [[2, 3], [11, end]], keys[2]: []}

    assert retime("import-ranges", droid.path, theirs, "-o", edits).status == 2
    assert retime("export-ranges", droid.path, "--edits", edits, "-o", edits).status == 2
    for content, words in (({keys[0]: [[1.5, 2]]}, "expected ranges"), ({}, "names no episode")):
        theirs.write_text(json.dumps(content))
        assert words in retime("import-ranges", droid.path, theirs, "-o", tmp_path / "new.yaml").err
