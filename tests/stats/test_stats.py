"""Statistics against NumPy over all rows, in memory and out of it."""

import json
from dataclasses import replace

import av
import numpy as np
import pyarrow as pa
import pytest
import torch
from builders import (
    CAMERA,
    actions_of,
    data_file,
    edit_columns,
    make_dataset,
    numbered,
    rows_of,
    set_value,
    snapshot,
    writable_copy,
    write_table,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import retime_nb as rt
from retime_nb.dataset.footage import Footage
from retime_nb.shards.assignment import Shard
from retime_nb.stats import measuring
from retime_nb.stats.job import StatsJob, StatsParameters
from retime_nb.stats.quantiles import Rows, exact_quantiles, weighted_quantiles
from retime_nb.stats.results import dataset_stats
from retime_nb.stats.stored import stored_episode_stats
from retime_nb.stats.summaries import (
    LEVELS,
    QUANTILES,
    as_summary,
    is_binary,
    merge_tables,
    table_of,
)


def assert_summarizes(summary, rows):
    rows = np.asarray(rows, np.float64).reshape(len(rows), -1)
    exact = {"min": rows.min(0), "max": rows.max(0), "count": [len(rows)]}
    exact |= {name: np.quantile(rows, q, axis=0) for name, q in QUANTILES.items()}
    for name, value in exact.items():
        assert np.array_equal(np.ravel(summary[name]), value), name
    np.testing.assert_allclose(np.ravel(summary["mean"]), rows.mean(0), rtol=1e-11, atol=1e-13)
    np.testing.assert_allclose(np.ravel(summary["std"]), rows.std(0), rtol=1e-9, atol=1e-12)


def inverted_cdf(values, weights):
    """NumPy's weighted `inverted_cdf`, for whole weights, also where NumPy is too old for it."""
    ordered = np.sort(np.repeat(values, weights, axis=0), axis=0)
    return ordered[[-(-percent * len(ordered) // 100) - 1 for percent in (1, 10, 50, 90, 99)]]


NUMBERS = st.sampled_from([0.0, 1.0, -1.0, 1e9, 0.1]) | st.floats(-1e12, 1e12)
BLOCKS = st.lists(
    arrays(float, st.tuples(st.just(2), st.integers(1, 60)), elements=NUMBERS),
    min_size=1,
    max_size=5,
)


@given(BLOCKS, st.integers(2, 400), st.booleans())
def test_quantiles_equal_numpys_in_chunks_of_any_size(blocks, chunk, are_kept):
    whole = np.hstack(blocks)
    ours = exact_quantiles(Rows(lambda: blocks, whole.shape[1], are_kept=are_kept), 2, chunk)
    assert np.array_equal(ours, np.quantile(whole, LEVELS, axis=1))


@pytest.mark.parametrize("kind", ["sorted", "reversed", "two levels", "heavy tails", "one spike"])
def test_quantiles_of_awkward_columns(kind):
    rng = np.random.default_rng(0)
    values = {
        "sorted": np.arange(200_001.0),
        "reversed": -np.arange(200_001.0),
        "two levels": rng.permutation(np.arange(200_001) > 198_000).astype(float),
        "heavy tails": rng.standard_cauchy(200_001) ** 9,
        "one spike": np.where(rng.random(200_001) < 0.89, 0.1, rng.normal(size=200_001)),
    }[kind][None]
    ours = exact_quantiles(Rows(lambda: np.array_split(values, 77, axis=1), values.size), 1, 9000)
    assert np.array_equal(ours, np.quantile(values, LEVELS, axis=1))


@given(BLOCKS, st.data(), st.integers(2, 400))
def test_weighted_quantiles(blocks, data, chunk):
    weights = [data.draw(st.integers(1, 9)) for _ in blocks]
    parts = [Rows(lambda b=b: [b], b.shape[1], w / 7) for b, w in zip(blocks, weights, strict=True)]
    expected = inverted_cdf(np.hstack(blocks).T, np.repeat(weights, [b.shape[1] for b in blocks]))
    assert np.array_equal(weighted_quantiles(parts, 2, chunk), expected)


@given(BLOCKS, st.randoms())
def test_merged_in_any_order_equals_the_whole(blocks, random):
    whole = np.hstack(blocks)
    random.shuffle(blocks)
    table = merge_tables(
        np.stack([table_of(b) for b in blocks]), np.array([b.shape[1] for b in blocks], float)
    )
    expected = [whole.min(1), whole.max(1), whole.mean(1), whole.std(1)]
    np.testing.assert_allclose(
        table[:4], expected, rtol=1e-9, atol=1e-13 * np.abs(whole).max() + 1e-150
    )
    for row, column in zip(whole, table.T, strict=True):
        if len(set(row)) == 1:
            assert column[:4].tolist() == [row[0], row[0], row[0], 0]
    assert is_binary(table).tolist() == [len(set(row)) == 2 for row in whole]


def test_a_third_level_is_seen_however_close_to_another():
    assert not is_binary(table_of(np.array([[-1, 0, 1e-30]])))


@pytest.mark.parametrize(
    "name", ["cr5_v21", "cr5_v30", "gr1_v20", "franka_tables_v21", "rebot_v30", "so101_broken_v30"]
)
def test_every_numeric_feature_of_the_real_datasets(real, name, monkeypatch):
    monkeypatch.setattr(av, "open", None)
    dataset = rt.open_dataset(real / name)
    stats = rt.compute_stats(dataset, images="none")
    others = ("video", "binary")
    assert stats.keys() == {key for key, f in dataset.features.items() if f.dtype not in others}
    for key in stats:
        assert_summarizes(stats[key], np.concatenate([episode[key] for episode in dataset]))
        assert_summarizes(stats.episodes[0][key], dataset.episode(0)[key])


def test_rows_that_are_not_kept_in_memory_are_read_again(tmp_path):
    dataset = rt.open_dataset(make_dataset(tmp_path, camera=None))
    measured = measuring.measure_all(
        replace(measuring.StatsPlan.of(dataset, "none"), keep_bytes=5000)
    )
    assert_summarizes(dataset_stats(measured)["action"], np.vstack([e.actions for e in dataset]))
    write_table(data_file(tmp_path, 1), pa.table(rows_of(1, 9)))
    with pytest.raises(rt.DataError, match="changed while it was read"):
        dataset_stats(measured)


def test_cameras(tmp_path):
    root = make_dataset(tmp_path, (150, 20), camera="image")
    sampled, every = (rt.compute_stats(root, images=mode)[CAMERA] for mode in ("sampled", "all"))
    rest = list(range(1000, 1020))
    for summary, numbers in (
        (every, range(150)),
        (sampled, np.linspace(0, 149, 100).round().astype(int)),
    ):
        pixels = np.stack([numbered(n) for n in [*numbers, *rest]]).reshape(-1, 3) / 255
        assert summary["mean"].shape == (3, 1, 1) and summary["count"] == len(numbers) + 20
        np.testing.assert_allclose(summary["std"].ravel(), pixels.std(0))
        np.testing.assert_allclose(summary["q90"].ravel(), np.quantile(pixels, 0.9, axis=0))


def test_camera_statistics_agree_with_lerobots(real):
    stats = rt.compute_stats(rt.open_dataset(real / "cr5_v21", episodes=[2]))[
        "observation.images.top"
    ]
    theirs = list(stored_episode_stats(real / "cr5_v21"))[2][2]["observation.images.top"]
    for name in theirs:  # theirs are of the frames before compression
        np.testing.assert_allclose(stats[name], theirs[name], atol=0.015)


@pytest.mark.parametrize(("balance", "row_weights"), [(True, (2, 3)), (False, (6, 3))])
def test_a_mixture_per_embodiment(tmp_path, balance, row_weights):
    shapes = {"a": ((20,), 7), "b": ((25, 35), 7), "c": ((9,), 3)}
    roots = [
        make_dataset(tmp_path / name, lengths, camera=None, width=width)
        for name, (lengths, width) in shapes.items()
    ]
    datasets = list(map(rt.open_dataset, roots))
    stats = rt.mixture_stats(datasets, [2, 3, 50], ["arm", "arm", "base"], balance=balance)
    rows = np.vstack([actions_of(0, 20), actions_of(0, 25), actions_of(1, 35)]).astype(float)
    weights = np.repeat(row_weights, [20, 60])
    repeated, arm = rows.repeat(weights, axis=0), stats["arm"]["action"]
    np.testing.assert_allclose([arm["mean"], arm["std"]], [repeated.mean(0), repeated.std(0)])
    assert np.array_equal([arm[name] for name in QUANTILES], inverted_cdf(rows, weights))
    if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
        theirs = np.quantile(rows, LEVELS, axis=0, weights=weights, method="inverted_cdf")
        assert np.array_equal([arm[name] for name in QUANTILES], theirs)
    assert stats["base"]["action"]["q50"].shape == (3,)
    with pytest.raises(rt.UsageError, match="embodiment"):
        rt.mixture_stats(datasets)


def test_shards_resume_and_equal_one_process(tmp_path, retime):
    root, work = make_dataset(tmp_path / "arm", (20,) * 6), tmp_path / "work"
    command = ("stats", root, "--json", "--work-dir", work)
    assert retime(*command, "--shard-count", 2, "--shard-index", 1).status == 0
    log = work / "shard_01_of_02.jsonl"
    lines = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join(lines)[:-40])  # a torn end
    changed = json.loads(lines[0])["episode"]
    set_value(data_file(root, changed), "action", 3, 7.0)
    write_table(data_file(root, (changed + 1) % 6), pa.table(rows_of(0, 0)))

    sharded = retime(*command, "--shard-count", 2)
    assert sharded.status == 0, sharded.err
    assert sharded.out == retime("stats", root, "--json").out
    assert (
        json.loads(sharded.out)["action"]["max"][0] == 7
        and (work / "shard_00_of_02.ipynb").exists()
    )
    assert retime(*command, "--shard-count", 1).out == sharded.out
    assert (work / "shard_00_of_01.jsonl").stat().st_size == 0


def outcomes(root, work):
    job = StatsJob(StatsParameters.parse({"datasets": root, "work_dir": work}))
    return job.run_shard(Shard(0, 1))


def test_a_camera_without_checksums_hides_no_change_of_the_rows(tmp_path, monkeypatch):
    def unreadable(footage):
        raise rt.DataError("A frame that is not sampled cannot be read.")

    monkeypatch.setattr(Footage, "checksums", unreadable)
    root, work = make_dataset(tmp_path / "arm"), tmp_path / "work"
    assert outcomes(root, work) == {"written": 3}
    set_value(data_file(root, 1), "action", 3, 7.0)
    assert outcomes(root, work) == {"completed_before": 2, "written": 1}
    assert rt.compute_stats(root, work_dir=work)["action"]["max"][0] == 7


def test_results_of_other_columns_count_as_missing(tmp_path):
    root, work = make_dataset(tmp_path / "arm", camera=None), tmp_path / "work"
    outcomes(root, work)
    for options, missing in (({}, 0), ({"action_keys": ["action", "timestamp"]}, 3)):
        datasets = [{"path": root} | options]
        job = StatsJob(StatsParameters.parse({"datasets": datasets, "work_dir": work}))
        assert len(job.missing(job.assigned(Shard(0, 1)))) == missing


def test_statistics_of_edited_data_are_never_written_into_the_dataset(tmp_path, retime):
    root, edits = make_dataset(tmp_path / "arm", camera=None), tmp_path / "edits.yaml"
    edits.write_text("episodes: {1: {cut: [[0, 5]]}}")
    before = snapshot(root)
    done = retime("stats", root, "--write", "--edits", edits)
    assert done.status == 2 and "edited data" in done.err
    with pytest.raises(rt.UsageError, match="edited data"):
        rt.write_stats(rt.compute_stats(rt.open_dataset(root, edits=edits)))
    assert snapshot(root) == before


def test_a_renamed_camera_is_measured_again(tmp_path):
    root, work = make_dataset(tmp_path / "arm"), tmp_path / "work"
    before = rt.compute_stats(root, work_dir=work)[CAMERA]
    (folder,) = root.rglob(CAMERA)
    folder.rename(folder.with_name("side"))
    info = root / "meta/info.json"
    info.write_text(info.read_text().replace(CAMERA, "side"))
    assert np.array_equal(rt.compute_stats(root, work_dir=work)["side"]["mean"], before["mean"])


@pytest.mark.parametrize("sharding", [(), ("--shard-count", 1)])
def test_a_nan_is_an_error_and_nothing_is_written(tmp_path, retime, sharding):
    root = make_dataset(tmp_path / "arm", camera=None)
    set_value(data_file(root, 1), "observation.state", 12, float("nan"))
    before, command = snapshot(root), ("stats", root, "--write", "-o", tmp_path / "out.json")
    done = retime(*command, *sharding)
    assert (done.status, done.out) == (1, "") and snapshot(root) == before
    assert "episode 1, row 12: 'observation.state' is NaN" in done.err
    assert "--exclude-episodes 1" in done.err and not (tmp_path / "out.json").exists()
    assert retime(*command, "--exclude-episodes", 1).status == 0
    assert [id for _, id, _ in stored_episode_stats(root)] == [0, 2]


def test_other_tools_formats(real, tmp_path, retime):
    cr5, gr1 = real / "cr5_v21", real / "gr1_v20"
    tags = ("--embodiment", "cr5", "--embodiment", "gr1")
    starvla = json.loads(retime("stats", cr5, gr1, *tags, "--format", "starVLA").out)
    assert starvla["cr5"]["action"]["mask"] == [True] * 6 + [False]
    assert starvla["gr1"]["state"].keys() == {"mean", "std", "max", "min", "q01", "q99"}
    assert (starvla["gr1"]["num_transitions"], starvla["gr1"]["num_trajectories"]) == (2096, 5)

    keys = ("--action-keys", "action.joints,action.gripper_close", "--format", "openpi")
    assert "--state-keys" in retime("stats", real / "franka_tables_v21", *keys).err
    retime(
        "stats",
        real / "franka_tables_v21",
        *keys,
        "--state-keys",
        "state.joints",
        "-o",
        tmp_path / "n.json",
    )
    openpi = json.loads((tmp_path / "n.json").read_text())["norm_stats"]
    assert {key: len(summary["q01"]) for key, summary in openpi.items()} == {
        "state": 7,
        "actions": 8,
    }
    retime("stats", cr5, "--no-images", "-o", tmp_path / "e.jsonl")
    assert json.loads((tmp_path / "e.jsonl").read_text().splitlines()[2])["stats"]["action"][
        "count"
    ] == [275]


@pytest.mark.parametrize("name", ["gr1_v20", "cr5_v21", "cr5_v30", "rebot_v30"])
def test_writing_keeps_the_old_files(real, tmp_path, retime, name):
    root = writable_copy(real / name, tmp_path / name)
    before = snapshot(root)
    assert retime("stats", root, "--write", "--no-images").status == 0
    after, dataset = snapshot(root), rt.open_dataset(root)
    for path, content in before.items():
        assert content in (after[path], after.get(path.with_name(path.name + ".bak")))
    stored = json.loads((root / "meta/stats.json").read_text())
    assert_summarizes(stored["action"], np.concatenate([episode.actions for episode in dataset]))
    for episode, (_, id, of_episode) in zip(dataset, stored_episode_stats(root), strict=True):
        assert_summarizes(of_episode["action"], episode.actions)
        assert id == episode.id and ("observation.images.top" in of_episode) == name.startswith(
            "cr5"
        )
    assert retime("stats", root, "--write", "--no-images").status == 0 and snapshot(root) == after


@pytest.mark.parametrize(
    ("statistic", "factor"), [("mean", 1.001), ("std", 1.05), ("max", 1.00002)]
)
def test_v20_refuses_stored_statistics_that_disagree(real, tmp_path, retime, statistic, factor):
    root = writable_copy(real / "gr1_v20", tmp_path / "gr1")
    stored = json.loads((root / "meta/stats.json").read_text())
    stored["action"][statistic][25] *= factor
    (root / "meta/stats.json").write_text(json.dumps(stored))
    before, done = snapshot(root), retime("stats", root, "--write", "--no-images")
    assert done.status == 1 and f"{statistic} of 'action'" in done.err and snapshot(root) == before


@given(
    arrays(
        np.float32,
        (9, 3),
        elements=st.sampled_from([0, 1, 3, 3 + 2**-22]) | st.floats(-1e4, 1e4, width=32),
    ),
    st.sampled_from(["mean_std", "min_max", "quantile"]),
)
def test_normalizers_are_finite_and_invertible_on_numpy_and_torch(rows, mode):
    summary = as_summary(table_of(rows.T.astype(float)), 9, (3,))
    normalizer = rt.Normalizer.from_stats(summary, mode)
    scaled, tensor = normalizer(rows), normalizer(torch.from_numpy(rows)[None])
    assert scaled.dtype == np.float32 and np.abs(scaled).max() < 3 and tensor.shape == (1, 9, 3)
    np.testing.assert_allclose(tensor[0], scaled, atol=0.1)  # float32 offsets, at a spread of 1e-6
    for restored in (normalizer.inverse(scaled), normalizer.inverse(tensor)[0]):
        np.testing.assert_allclose(restored, rows, atol=1e-6 * max(1, np.abs(rows).max()))
    assert normalizer(torch.from_numpy(rows).bfloat16()).dtype == torch.bfloat16


def test_what_each_mode_maps_where():
    stats = {"min": [0.0], "max": [10.0], "q01": [2.0], "q99": [6.0], "mean": [3.0], "std": [0.5]}
    mapped = {
        m: rt.Normalizer.from_stats(stats, m)([6])[0]
        for m in ("min_max", "q99", "MEAN_STD", "none")
    }
    assert mapped == {"min_max": 0.2, "q99": 1, "MEAN_STD": 6, "none": 6}


def test_a_runs_statistics_are_of_finite_training_rows_and_cached(tmp_path, monkeypatch):
    root = make_dataset(tmp_path / "arm", (20, 31, 25, 12), camera=None)
    for id in range(4):
        set_value(data_file(root, id), "action", 5, float("nan"))
    run = {
        "datasets": [{"path": root, "embodiment": "arm"}],
        "validation_fraction": 0.25,
        "num_workers": 0,
    }
    run |= {"output_dir": tmp_path / "run", "normalize": {"action[:6]": "min_max"}}
    with pytest.warns(rt.RetimeWarning, match="non_finite"):
        loader = rt.build_dataloader(run)
        monkeypatch.setattr("retime_nb.sampling.normalizing.measure_all", None)
        validation = rt.build_dataloader(run, split="validation")
        monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
        rt.build_dataloader(run | {"output_dir": tmp_path / "rank1"})
    held = loader.plan.validation_episodes["arm"]
    episodes = [e.actions for e in rt.open_dataset(root, exclude_episodes=held)]
    rows = np.concatenate([np.delete(actions, 5, axis=0) for actions in episodes]).astype(float)
    written = json.loads((tmp_path / "run/dataset_statistics.json").read_text())["arm"]
    assert written["action"]["q99"] == np.quantile(rows, 0.99, axis=0).tolist()
    assert written["num_transitions"] == len(rows) and not (tmp_path / "rank1").exists()

    for sample in (loader.dataset[0], validation.dataset[0]):
        raw = (
            rt.open_dataset(root)
            .episode(sample["episode_index"].item())
            .actions[sample["frame_index"]]
        )
        scaled = 2 * (raw - rows.min(0)) / np.ptp(rows, axis=0) - 1
        np.testing.assert_allclose(sample["action"], [*scaled[:6], raw[6]], atol=1e-6)
        np.testing.assert_allclose(
            loader.normalizers["arm"]["action"].inverse(sample["action"]), raw, atol=1e-6
        )


def test_named_slices_are_normalized_where_they_land(real):
    keys = {
        "action_keys": ["action.right_hand", "action.right_arm"],
        "state_keys": ["state.right_arm"],
    }
    run = {
        "datasets": [{"path": real / "gr1_v20", **keys}],
        "sample_format": "starvla",
        "num_workers": 0,
    }
    modes = {"action.right_arm": "min_max", "state": "mean_std"}
    raw, scaled = (
        rt.build_dataloader(run | {"normalize": asked}).dataset[3] for asked in ({}, modes)
    )
    stats = rt.compute_stats(real / "gr1_v20", images="none")
    low, high = (stats["action"][end][22:29] for end in ("min", "max"))
    assert np.array_equal(scaled["action"][0, :6], raw["action"][0, :6])
    np.testing.assert_allclose(
        (scaled["action"][0, 6:] + 1) / 2 * (high - low) + low, raw["action"][0, 6:], atol=3e-3
    )
    mean, std = (stats["observation.state"][name][22:29] for name in ("mean", "std"))
    np.testing.assert_allclose(scaled["state"][0] * std + mean, raw["state"][0], atol=3e-3)
    for wrong in (
        {"action.left_arm": "min_max"},
        {"action[0:14]": "min_max"},
        {"action": "zscore"},
    ):
        with pytest.raises(rt.UsageError, match="Unknown"):
            rt.build_dataloader(run | {"normalize": wrong})


def test_irregular_columns_stop_no_job(tmp_path):
    root = make_dataset(tmp_path, (6, 6, 6), camera=None)
    for id in range(3):
        edit_columns(
            data_file(root, id),
            boxes=lambda _: [[1.0] * row for row in range(6)],
            objects=lambda _, id=id: [[1.0] * (id + 1)] * 6,
            speech=lambda _: [[{"text": "stop"}] * row for row in range(6)],
        )
    batch = next(iter(rt.build_dataloader({"datasets": [root], "num_workers": 0})))
    for keys in (rt.compute_stats(root).keys(), batch.keys()):
        assert "action" in keys and not {"boxes", "objects", "speech"} & keys
    result = rt.check(root)
    assert result.ok and [f.subject for f in result.findings if f.kind == "ragged"] == ["boxes"]


def test_columns_of_matrices_and_booleans(tmp_path):
    root, grid = make_dataset(tmp_path, (6,), camera=None), np.arange(36).reshape(6, 2, 3)
    edit_columns(
        data_file(root, 0), touch=lambda _: grid.tolist(), done=lambda _: np.arange(6) == 5
    )
    stats = rt.compute_stats(root)
    assert np.array_equal(stats["touch"]["mean"], grid.mean(0)) and stats["done"]["mean"] == [1 / 6]
