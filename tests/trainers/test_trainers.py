"""What the launchers, openpi's sampler and its ranges do without the trainers themselves."""

import json
from itertools import islice

import numpy as np
import pytest
from builders import data_file, make_dataset, set_value

import retime_nb as rt
from retime_nb.demo.other_formats import example_droid
from retime_nb.trainers.lerobot_launcher import check_resume
from retime_nb.trainers.run_records import write_record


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
    rows = [
        np.reshape(list(islice(sampler, steps * 6 // processes)), (steps, -1))
        for sampler in samplers
    ]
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


def test_a_resumed_run_is_known_by_its_rows_and_not_by_its_edit_list(tmp_path):
    root = make_dataset(tmp_path / "arm", camera=None)

    def plan_with(edits, name="edits.yaml"):
        (tmp_path / name).write_text(f"episodes: {edits}")
        return rt.DrawPlan.from_config({"datasets": [{"path": root, "edits": tmp_path / name}]})

    write_record(tmp_path, plan_with("{0: {cut: [[0, 5]]}}"))
    check_resume(tmp_path, plan_with("{0: {cut: [[0, 5, waiting]]}}", "copy.yaml"))
    with pytest.raises(rt.UsageError, match=r"other rows.*edits.yaml, as of then") as refusal:
        check_resume(tmp_path, plan_with("{0: {cut: [[15, 20]]}}"))  # as many frames are left
    assert "start_step" not in str(refusal.value)  # a launcher has none
    unedited = {"datasets": [root]}
    with pytest.raises(rt.UsageError, match="It had other edits"):
        check_resume(tmp_path, rt.DrawPlan.from_config(unedited))

    write_record(tmp_path, rt.DrawPlan.from_config(unedited))
    set_value(data_file(root, 0), "action", 3, 50.0)
    with pytest.warns(rt.RetimeWarning, match="other rows"):
        check_resume(tmp_path, rt.DrawPlan.from_config(unedited))


@pytest.mark.parametrize("command", ["lerobot-train", "starvla-train"])
def test_a_launcher_says_what_it_needs(retime, command):
    done = retime(command, "--seed=3")
    assert done.status == 1 and "This needs" in done.err


def test_droid_ranges_go_both_ways(retime, tmp_path):
    droid = rt.open_dataset(example_droid())
    theirs, edits, ours = (tmp_path / name for name in ("a.json", "e.yaml", "b.json"))
    keys = ["{recording_folderpath}--{file_path}".format(**episode.metadata) for episode in droid]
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
