"""Edit lists as people type them, and datasets seen through them."""

import json
import pickle

import numpy as np
import pytest
from builders import CAMERA, make_dataset, shown
from hypothesis import given
from hypothesis import strategies as st
from robots import FPS, PAUSE, Take, take, written

import retime_nb as rt
from retime_nb.edits.edit import Cut, Edit, Flag, Speed, encode_pace
from retime_nb.edits.edited_dataset import evenly_spaced

TYPED = """\
episodes:
  7: {cut: [[0, 90]], task: pick up the banana}
  12: {speed: [[40, 120, 2]]}
  24: {drop: grasped twice}
"""


def listed(folder, episodes):
    (path := folder / "edits.yaml").write_text(f"episodes: {episodes}")
    return path


def config(dataset, edits, **more):
    entry = {"path": dataset, "edits": edits}
    return {"datasets": [entry], "per_device_batch_size": 32, "num_workers": 0} | more


@pytest.mark.parametrize(
    "text",
    [
        TYPED,
        "\ufeff" + TYPED.replace("\n", "\r\n\r\n"),
        TYPED.replace("12:", "000012:").replace("[0, 90]", "[00, 090]").replace("7:", "'7':"),
        TYPED.replace("episodes", "Episodes").replace("cut", "CUT").replace("[[0, 90]]", "[0, 90]"),
        "---\n# mine\n" + TYPED.replace("{speed", "{drop: no, task: ~, speed") + "...\n",
    ],
)
def test_a_list_as_people_type_it(tmp_path, text):
    (path := tmp_path / "edits.yaml").write_bytes(text.encode())
    assert list(rt.open_edits(path).values()) == [
        Edit(7, [Cut(0, 90)], task="pick up the banana"),
        Edit(12, speed=[Speed(40, 120, 2)]),
        Edit(24, drop="grasped twice"),
    ]


@pytest.mark.parametrize(
    ("episodes", "words"),
    [
        ("{9: {drop: x}}", "no episode 9"),
        ("{one: {drop: x}}", "no episode one"),
        ("{1: {cuts: [[0, 5]]}}", "episode 1: Unknown key 'cuts'. Did you mean 'cut'?"),
        ("{1: {cut: [[5, 32]]}}", "episode 1: cut: the range [5, 32] ends after its 31 frames"),
        ("{1: {cut: [[5, 5]]}}", "episode 1: cut: the range [5, 5] is empty"),
        ("{1: {cut: [[-5, 9]]}}", "'-5'"),
        ("{1: {cut: [[0, 2.5]]}}", "'2.5'"),
        ("{1: {cut: 0-9}}", "'0-9'"),
        ("{1: {cut: [[0, 9], [9, 31]]}}", "every frame is cut"),
        ("{1: {speed: [[0, 9, 0]]}}", "episode 1: speed: expected a speed"),
        ("{1: {speed: [[0, 9, nan]]}}", "episode 1: speed: expected a speed"),
        ("{1: {speed: [[0, 9, 2], [8, 12, 3]]}}", "[0, 9] and [8, 12] overlap"),
        ("{1: {drop: shaky, too dark}}", "'too dark'"),
        ("{1: {drop: a}, 01: {drop: b}}", "episode 1 is given twice"),
        ("{1: {cut: [[0, 2]], cut: [[5, 7]]}}", "cut is given twice under 1"),
        ("{1: {frames: 31, pace: eJwDAAAAAAE=}}", "pace is damaged"),
        ("{1: {cut: [[0, 2]], Cut: [[5, 7]]}}", "episode 1: cut: it is given twice"),
        ("{1: {cut: [[0, 2, too, dark]]}}", "episode 1: cut: Unknown author 'dark'"),
        ("{1: {task: [a, b]}}", "episode 1: task: expected text"),
        ("{1: {reviewed: maybe}}", "episode 1: reviewed: expected true or false; got 'maybe'"),
        ("{1: {frames: 30, cut: [0, 2]}}", "episode 1: it has 31 frames, and the list says 30"),
        ("{1: {drop: 0}}", "episode 1: drop: '0' does not say whether"),
        ("{1: {drop: n}}", "episode 1: drop: 'n' does not say whether"),
        ("{1: {drop: Keep it.}}", "episode 1: drop: 'Keep it.' does not say whether"),
        ("\n  1:\n    Drop:  # cup fell", "episode 1: drop: an empty value does not say"),
        ("{1: {drop}}", "episode 1: drop: an empty value does not say"),
        ("{1: {drop: [0, 9]}}", "episode 1: drop: expected text"),
        ("{1: {speed: [[10, 20, 1,5]]}}", "episode 1: speed: the number 5 stands where the reason"),
        ("{1: {cut: [[0, 1,200]]}}", "episode 1: cut: the number 200 stands where the reason"),
        ("{1: {cut: [0, 5, 10, 15]}}", "episode 1: cut: the number 10 stands where the reason"),
        ("\n  1:\n    task: pick up cube #2", "line 3: '#2' may be part of the task"),
        ("{1: drop}", "episode 1: expected keys"),
        ("[1, 2]", "take keys"),
        (
            "{}\nrobot: {action: [{name: a, index: 0}]}",
            "robot: it is damaged",
        ),
        ("[" * 100_000, "nest"),
        ("{}\nformat_version: 3", "format version '3'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, retime, episodes, words):
    dataset, path = make_dataset(tmp_path / "d", camera=None), listed(tmp_path, episodes)
    done = retime("convert", dataset, tmp_path / "clean", "--to", "zarr", "--edits", path)
    assert done.status and words in done.err and str(path) in done.err
    assert not (tmp_path / "clean").exists()


@pytest.mark.parametrize("number", [True, 2.0, -1, 10**30, None, [1]])
def test_a_frame_in_json_is_an_integer(tmp_path, number):
    path = tmp_path / "edits.json"
    path.write_text(json.dumps({"episodes": {1: {"cut": [[0, number]]}}}))
    with pytest.raises(rt.UsageError, match="episode 1: cut: expected a frame's number"):
        rt.open_edits(path)


@pytest.mark.parametrize(
    "entry", [{"drop": 0}, {"drop": "keep"}, {"drop": ""}, {"cut": [0, 1, 200]}]
)
def test_what_is_ambiguous_in_yaml_is_so_in_json(tmp_path, entry):
    path = tmp_path / "edits.json"
    path.write_text(json.dumps({"episodes": {1: entry}}))
    with pytest.raises(rt.UsageError, match=r"does not say whether|where the reason goes"):
        rt.open_edits(path)


@pytest.mark.parametrize(
    ("entry", "meant"),
    [
        ("drop: '5'", Edit(1, drop="5")),
        ("drop: no grasp", Edit(1, drop="no grasp")),
        ("drop: not ok", Edit(1, drop="not ok")),
        ("drop: keeps slipping #see 4", Edit(1, drop="keeps slipping")),
        ("drop: null", Edit(1)),
        (
            "cut: [[0, 1, '200'], [5, 9, 2nd try]]",
            Edit(1, [Cut(0, 1, "200"), Cut(5, 9, "2nd try")]),
        ),
        ("speed: [[10, 50, 1.5, '5']]", Edit(1, speed=[Speed(10, 50, 1.5, "5")])),
        ("task: 'pick up cube #2' #red", Edit(1, task="pick up cube #2")),
        ("task: pick up cube # 2", Edit(1, task="pick up cube")),
        ("task: pick up cube#2", Edit(1, task="pick up cube#2")),
    ],
)
def test_what_has_one_meaning_is_read_also_after_saving(tmp_path, entry, meant):
    path = listed(tmp_path, f"\n  1:\n    {entry}")
    for _ in range(2):
        edits = rt.open_edits(path)
        assert edits[1] == meant
        edits.save(path)


@pytest.mark.parametrize("frames", [30, 32])
def test_a_length_that_disagrees_with_the_data_is_refused(tmp_path, frames):
    dataset, path = make_dataset(tmp_path / "d", camera=None), tmp_path / "edits.yaml"
    edits = rt.curate(dataset, strength=0)
    edits.save(path)
    assert len(rt.open_dataset(dataset, edits=path).episode(1)) == edits[1].frames == 31

    edits[1].frames = frames  # after the list has once been found to fit
    edits.save(path)
    with pytest.raises(rt.UsageError, match=f"has 31 frames, and the list says {frames}"):
        rt.open_dataset(dataset, edits=path)
    with pytest.raises(rt.UsageError, match=f"has 31 frames, and the list says {frames}"):
        rt.open_edits(path, dataset)


def test_a_list_that_was_just_made_opens_without_reading_an_episode(tmp_path, monkeypatch):
    dataset, path = make_dataset(tmp_path / "d", camera=None), tmp_path / "edits.yaml"
    rt.curate(dataset, strength=0).save(path)
    reader = rt.open_dataset(dataset).reader
    for method in ("column", "length"):
        monkeypatch.setattr(type(reader), method, lambda *_: pytest.fail("An episode was read."))
    assert len(rt.open_dataset(dataset, edits=path)) == 3


texts = st.text(st.characters(exclude_categories=["Cs"]), max_size=12)
reasons = texts.map(lambda text: f"why: {text}")


@given(
    texts.filter(lambda t: t.strip() == t),
    reasons,
    st.integers(0, 99),
    st.sampled_from(["yaml", "json"]),
)
def test_any_edit_survives_its_file(tmp_path, task, reason, seed, ending):
    pace = encode_pace(np.random.default_rng(seed).uniform(0.1, 1, 50))
    flags = [Flag(reason, 1, 4, 2.5)]
    edit = Edit(
        3,
        [Cut(2, 9, task, "tool"), Cut(20, 22, reason)],
        [Speed(9, 12, 1.5)],
        pace,
        task,
        reason,
        flags=flags,
        frames=50,
    )
    (path := tmp_path / f"edits.{ending}").unlink(missing_ok=True)
    rt.EditList([edit, Edit("take a")]).save(path)
    back = rt.open_edits(path)
    assert dict(back) == {3: edit, "take a": Edit("take a")} and back[3].flags[0].frames == (1, 4)


def test_an_empty_file_is_no_list_but_may_become_one(tmp_path):
    dataset, path = make_dataset(tmp_path / "d", camera=None), tmp_path / "edits.yaml"
    path.touch()
    with pytest.raises(rt.UsageError, match="expected the key `episodes`"):
        rt.open_dataset(dataset, edits=path)
    with pytest.raises(rt.UsageError, match="Save the list"):
        rt.open_dataset(dataset, edits=(edits := rt.curate(dataset)))
    edits.save(path)
    assert len(rt.open_dataset(dataset, edits=path)) == 3


def test_a_typed_list_learns_its_lengths_from_the_dataset(tmp_path):
    dataset, path = (
        make_dataset(tmp_path / "d", camera=None),
        listed(tmp_path, "{0: {cut: [0, 5]}}"),
    )
    with pytest.raises(rt.UsageError, match=r"open_edits\(path, dataset\)"):
        _ = rt.open_edits(path)[0].durations
    assert [edit.durations.sum() for edit in rt.open_edits(path, dataset).values()] == [15, 31, 25]


@pytest.mark.parametrize(
    "kind",
    [{}, {"version": "v3.0"}, {"camera": "image"}, {"video_fps": 30}],
    ids=["v2.1", "v3.0", "images", "by time"],
)
def test_samples_name_and_show_their_recorded_frames(tmp_path, kind):
    dataset = make_dataset(tmp_path / "d", **kind)
    path = listed(tmp_path, "{0: {drop: x}, 1: {cut: [[0, 3], [10, 20]], task: new}}")
    edited, recorded = rt.open_dataset(dataset, edits=path), rt.open_dataset(dataset)
    assert [(e.id, len(e), e.task == "new") for e in edited] == [
        (1, 7, True),
        (1001, 11, True),
        (2, 25, False),
    ]
    assert pickle.loads(pickle.dumps(edited)).episode(1001).origin.frames[0] == 20

    run = config(dataset, path, delta_timestamps={"action": [0, 0.1, 0.2]}, image_dtype="uint8")
    rt.pack(run, tmp_path / "pack", lossless=True)
    for more in ({}, {"pack_path": tmp_path / "pack"}):
        batch = next(iter(rt.build_dataloader(run | more)))
        pictures = shown(batch[CAMERA].permute(0, 2, 3, 1).numpy())
        for sample, (id, frame) in enumerate(
            zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True)
        ):
            episode, last = recorded.episode(id), 9 if (id, frame < 10) == (1, True) else 99
            rows = np.minimum(frame + np.arange(3), min(last, len(episode) - 1))
            assert id == 2 or (id == 1 and frame not in (0, 1, 2, *range(10, 20)))
            assert np.allclose(batch["action"][sample], episode.actions[rows])
            assert pictures[sample] == shown(episode.frames(CAMERA, [frame]))[0]


@pytest.mark.parametrize(
    "name", ["bridge_rlds", "pusht_small.zarr", "robosuite_hdf5/lift.hdf5", "cr5_v30"]
)
def test_every_job_works_through_edits_on_every_format(real, tmp_path, retime, name):
    recorded = rt.open_dataset(real / name, fps=10)
    first = recorded.episode(recorded.episode_ids[0])
    path = listed(tmp_path, {first.id: {"cut": [[0, 2], [len(first) - 1, len(first)]]}})
    options = {"fps": 10, "episodes": [first.id], "edits": path}
    (episode,) = edited = rt.open_dataset(real / name, **options)
    assert (
        np.array_equal(episode.actions, first.actions[2:-1])
        and episode.timestamps[0] == first.timestamps[0]
    )
    for camera in edited.cameras[:1]:
        assert np.array_equal(episode.frames(camera, [0, 3]), first.frames(camera, [2, 5]))
    if "is_first" in edited.features:
        assert episode["is_first"].tolist() == [True] + [False] * 6

    mean = rt.compute_stats(edited, images="none")["action"]["mean"]
    assert np.allclose(mean, first.actions[2:-1].mean(axis=0, dtype=float))
    cache = rt.score(edited, tmp_path / "cache", method="events")
    assert [len(record) for record in cache.values()] == [len(first) - 3]
    run = {"datasets": [{"path": real / name, "cameras": [], **options}], "num_workers": 0}
    batch = next(
        iter(
            rt.build_dataloader(
                run | {"temporal_proposal_path": cache.path, "per_device_batch_size": 4}
            )
        )
    )
    assert np.allclose(batch["action"], first.actions[batch["frame_index"]])
    assert retime("report", cache.path, "-o", tmp_path / "r.html").status == 0
    kinds = {finding.kind for finding in rt.check(edited).findings}
    assert kinds <= {
        finding.kind
        for finding in rt.check(rt.open_dataset(real / name, fps=10, episodes=[first.id])).findings
    }


def test_windows_step_over_a_pause_and_never_over_motion(tmp_path):
    dataset = written(tmp_path / "d", [take(n) for n in range(3)])
    path = listed(
        tmp_path, {0: {"cut": [[PAUSE[8], PAUSE[-3]]]}, 1: {"cut": [[75, 78], [170, 190]]}}
    )
    edited = rt.open_dataset(dataset, edits=path)
    assert edited.episode_ids == [0, 1, 1001, 2001, 2]
    for align in ("index", "time"):
        window = edited.episode(0).window(PAUSE[7], {"frame_index": [0, 1 / FPS]}, align)
        assert window["frame_index"].tolist() == [PAUSE[7], PAUSE[-3]]
    assert edited.episode(1).window(74, {"action": [0, 1 / FPS]})["action_is_pad"].tolist() == [
        False,
        True,
    ]
    assert rt.open_dataset(dataset, edits=path, exclude_episodes=[1]).episode_ids == [0, 2]
    assert rt.open_dataset(dataset, edits=path, episodes="0,2001").episode_ids == [0, 2001]


def test_a_changed_list_is_never_taken_for_the_old_one(tmp_path, retime):
    dataset = make_dataset(tmp_path / "d")
    for first in (3, 5):
        path = listed(
            tmp_path,
            {
                id: {"cut": [[0, first], [12 + first, length]]}
                for id, length in enumerate((20, 31, 25))
            },
        )
        run = config(dataset, path, normalize={"action": "min_max"}, image_dtype="uint8")
        if first == 3:
            rt.pack(run, tmp_path / "pack")
            rt.score(rt.open_dataset(dataset, edits=path), tmp_path / "cache", method="uniform")
        frames = next(iter(rt.build_dataloader(run)))["frame_index"]
        assert first <= frames.min() and frames.max() < 12 + first
    for stale in ({"pack_path": tmp_path / "pack"}, {"temporal_proposal_path": tmp_path / "cache"}):
        with pytest.raises(rt.RetimeError):
            next(iter(rt.build_dataloader(run | stale)))
    done = retime("stats", dataset, "--edits", path, "--write")
    assert done.status == 2 and "edited" in done.err


@pytest.mark.parametrize("kind", ["position", "velocity", "delta"])
def test_the_loader_runs_its_windows_along_the_clock(tmp_path, kind):
    recorded = take(0, kind)
    dataset = written(tmp_path / "d", [recorded, take(1, kind)])
    path = listed(tmp_path, {0: {"speed": [[0, len(recorded.action), 2]]}, 1: {"drop": "x"}})
    run = config(dataset, path, delta_timestamps={"action": [0, 1 / FPS, 2 / FPS]}, pad=False)
    batch = next(iter(rt.build_dataloader(run)))
    rows = batch["frame_index"].numpy()[:, None] + [0, 2, 4]
    arm = np.pad(recorded.action[:, :5], ((0, 1), (0, 0)))
    expected = arm[rows] + (kind != "position") * arm[rows + 1]
    assert np.allclose(batch["action"][..., :5], expected, atol=1e-5) and (rows[:, 0] % 2).any()
    assert np.allclose(batch["observation.state"], recorded.state[rows[:, 0]], atol=1e-6)

    edited = rt.open_dataset(dataset, edits=path)
    largest = rt.compute_stats(edited)["action"]["max"][:5] / np.maximum(
        recorded.action[:, :5].max(axis=0), 1e-9
    )
    assert largest.max() == pytest.approx(1 if kind == "position" else 2, rel=0.01)
    assert len(evenly_spaced(edited).episode(0)) == len(recorded.action) // 2


def test_a_limit_slows_the_clock_and_the_robot_still_arrives(tmp_path):
    takes = [take(n, "velocity", steady=True) for n in range(2)]
    for recorded in takes:
        recorded.action[:, :5] = np.clip(recorded.action[:, :5] * 2.5, -1, 1)
    dataset = written(tmp_path / "d", takes)
    path = listed(tmp_path, {0: {"speed": [[0, len(takes[0].action), 4]]}})
    actions = evenly_spaced(rt.open_dataset(dataset, edits=path)).episode(0).actions[:, :5]
    assert np.abs(actions).max() <= 1 + 1e-6 and len(actions) < len(takes[0].action) * 0.7
    assert np.allclose(actions.sum(axis=0), takes[0].action[:, :5].sum(axis=0), atol=1e-3)


def test_an_unsure_kind_is_not_retimed_until_it_is_settled(tmp_path, retime):
    action = take(0, "delta").action
    blind = [Take(action, np.zeros((len(action), 1)), None)]
    call = [
        "info",
        written(tmp_path / "d", blind),
        "--json",
        "--edits",
        listed(tmp_path, "{0: {speed: [0, 99, 2]}}"),
    ]
    done = retime(*call)
    assert done.status == 2 and "--action-type" in done.err
    done = retime(*call, "--action-type", "delta", "--gripper-dims", 5)
    assert json.loads(done.out)["frames"] == len(blind[0].action)
