"""Weights reach the right recorded frame, from a cache, a table or LeRobot's scores."""

import json
import shlex
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import make_dataset, set_value, shown, snapshot
from PIL import Image

import retime_nb as rt
from retime_nb.review.picture_grid import LINE_PIXELS, MARGIN_PIXELS

LENGTHS = (40, 31, 25)
HEADER = "episode_index,frame_index,weight"
ROWS = [f"{id},{at},{100 * id + at}" for id, length in enumerate(LENGTHS) for at in range(length)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("weights") / "arm", LENGTHS)


@pytest.fixture(scope="module")
def edited(root):
    """Episode 0 loses its start, and is split in two. Episode 1 is sped up."""
    edits = {0: {"cut": [[0, 7], [15, 28]]}, 1: {"cut": [[0, 3]], "speed": [[5, 25, 2]]}}
    (path := root.parent / "edits.json").write_text(json.dumps({"episodes": edits}))
    entry = {"path": str(root), "edits": str(path), "action_type": "position"}
    assert rt.open_dataset(**entry).episode_ids == [0, 1000, 1, 2]
    return entry


@pytest.fixture(scope="module")
def cache(edited, root):
    return rt.score(rt.open_dataset(**edited), root.parent / "cache", method="random", ratio=0.3)


def loader_of(*entries, split="train", **keys):
    run = {"datasets": list(entries), "per_device_batch_size": 32, "num_workers": 0}
    return rt.build_dataloader(run | keys, split=split)


def batch_of(*entries, **keys):
    return next(iter(loader_of(*entries, **keys)))


def saved(folder, lines, name="weights.csv"):
    (folder / name).write_bytes("\n".join(lines).encode())
    return folder / name


def assert_numbered(batch):
    assert batch["loss_weight"].numpy().dtype == np.float32
    assert (batch["loss_weight"] == 100 * batch["episode_index"] + batch["frame_index"]).all()


def test_one_frame_number_everywhere(edited, cache, tmp_path, retime):
    run = {"datasets": [edited], "temporal_proposal_path": str(cache.path), "seed": 3}
    run |= {"per_device_batch_size": 32, "image_dtype": "uint8", "num_workers": 0}
    (config := tmp_path / "run.yaml").write_text(json.dumps(run))
    picture = tmp_path / "update.png"
    traced = retime("trace", config, "--step", 0, "--json", "--picture", picture)
    draws = json.loads(traced.out)["draws"]
    batch = next(iter(rt.build_dataloader(config)))
    assert [draw["frame"] for draw in draws] == batch["frame_index"].tolist()
    assert [draw["recording"] for draw in draws] == batch["episode_index"].tolist()
    assert {draw["episode"] for draw in draws} == {0, 1000, 1, 2}
    unpruned = batch_of(edited, seed=3)
    assert [draw["base_frame"] for draw in draws] == unpruned["frame_index"].tolist()

    lines = map(json.loads, next(cache.path.glob("*.jsonl")).read_text().splitlines())
    stored = {line["trajectory_id"]: line["keep_indices"] for line in lines}
    for draw in draws:
        assert draw["frame"] in stored[draw["episode"]]
        assert cache["arm", draw["episode"]].keep_indices.tolist() == stored[draw["episode"]]
    assert rt.prune(cache, tmp_path / "all", ratio=1)["arm", 1000].keep_indices[0] == 28

    top = LINE_PIXELS + 2 * MARGIN_PIXELS
    first_row = np.asarray(Image.open(picture))[top : top + 64, MARGIN_PIXELS:]
    tiles = [first_row[:, 208 * place :][:, :64] for place in range(7)]
    assert shown(tiles) == [1000 * draw["recording"] + draw["frame"] for draw in draws[:7]]
    for name in (tmp_path / "update.txt", f"{edited['path']}/update.png"):
        assert retime("trace", config, "--step", 0, "--picture", name).status == 2


def test_loss_weights_of_a_cache(edited, cache):
    plain = batch_of(edited)
    batch = batch_of(edited, loss_weight_path=cache.path, num_workers=1)
    assert "loss_weight" not in plain and (batch["index"] == plain["index"]).all()
    scores, kept = {}, set()
    for record in cache.values():
        places = [(record.episode % 1000, frame) for frame in record.frames.tolist()]
        scores |= zip(places, record.scores, strict=True)
        kept |= {places[row] for row in record.keep_rows}
    places = list(zip(batch["episode_index"].tolist(), batch["frame_index"].tolist(), strict=True))
    assert np.allclose(batch["loss_weight"], [scores[place] for place in places])

    keys = {"loss_weight_path": cache.path, "loss_weight_column": "kept"}
    samples = batch_of(edited, sample_format="starvla", **keys)
    assert [sample["loss_weight"] for sample in samples] == [place in kept for place in places]
    validation = batch_of(edited, split="validation", validation_fraction=0.3, **keys)
    assert (validation["loss_weight"] == 1).all()


@pytest.mark.parametrize(
    "lines",
    [
        [HEADER, *ROWS],
        [f"\ufeff{HEADER.title()}\r", "\r", *(f"{row}\r" for row in ROWS[::-1]), ",,\r", ""],
        ["sep=;", *(line.replace(",", " ; ") for line in [HEADER, *ROWS])],
        [line.replace(",", "\t") for line in [HEADER, *(f"00{row}" for row in ROWS)]],
        [f",{HEADER},note", *(f'{at},{row},"a, b"' for at, row in enumerate(ROWS))],
        [f"dataset_name,{HEADER}", "other,0,0,-1", *(f"arm,{row}" for row in ROWS)],
    ],
)
def test_a_csv_file_as_people_save_it(edited, tmp_path, lines):
    assert_numbered(batch_of(edited, loss_weight_path=saved(tmp_path, lines, "weights.CSV")))


def test_a_list_for_each_episode(root, tmp_path):
    lists = [list(range(100 * id, 100 * id + length)) for id, length in enumerate(LENGTHS)]
    cells = [f'"{lists[0]}"', " ".join(map(str, lists[1])), f'"{np.array(lists[2], float)}"']
    lines = ["dataset_name,trajectory_id,weights", *(f"arm,{i},{c}" for i, c in enumerate(cells))]
    assert_numbered(batch_of(root, loss_weight_path=saved(tmp_path, lines)))


def test_a_proposal_lists_only_its_frames(edited, tmp_path):
    path = saved(tmp_path, [HEADER, "0,3,9", "0,8,1", "0,30,1", "1,10,true", "2,4,1", "2,5,0"])
    batch = batch_of(edited, temporal_proposal_path=path)
    assert set(batch["frame_index"].tolist()) == {8, 30, 10, 4}


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ([HEADER, *ROWS[:8], *ROWS[9:]], "episode 0: frame 8 has no weight"),
        ([HEADER, *ROWS[:8], "0,8,", *ROWS[9:]], "frame 8 has no weight"),
        ([HEADER, *ROWS[:30], "0,30,-1", *ROWS[31:]], "frame 30 has the weight -1"),
        ([HEADER, *ROWS[:30], "0,30,1e39", *ROWS[31:]], "frame 30 has the weight 1e"),
        ([HEADER, *ROWS, "0,9,1"], "two rows for frame 9"),
        ([HEADER, *ROWS, "0,40,1"], "has the frames 0 to 39"),
        ([HEADER, *ROWS[:40]], "1, 2 have no row"),
        ([HEADER], "0, 1000, 1, 2 have no row"),
        ([HEADER, "0,0,0,5"], "cannot be read as CSV"),
        ([HEADER.replace(",", ";"), "0;0;0,5"], "other than numbers"),
        (["episode_index,frame_index,a,b", "0,0,1,1"], "loss_weight_column"),
        ([f"{HEADER},Weight", "0,0,1,1"], "two columns called weight"),
        (["episode,frame,weight", "0,0,1"], "expected episode_index"),
        ([], "cannot be read as CSV"),
    ],
)
def test_a_bad_table_is_refused(edited, tmp_path, lines, words):
    with pytest.raises(rt.RetimeError, match=words):
        loader_of(edited, loss_weight_path=saved(tmp_path, lines))


def test_a_state_knows_its_loss_weights(root, tmp_path):
    short = {"max_steps": 1, "per_device_batch_size": 1}
    (first,) = loader_of(root, **short).plan.required_episodes(1)["arm"]
    some = saved(tmp_path, [HEADER, *(row for row in ROWS if row[0] == str(first))], "some.csv")
    state = json.loads(json.dumps(loader_of(root, loss_weight_path=some, **short).state_dict()))
    filled = saved(tmp_path, [HEADER, *ROWS])
    loader_of(root, loss_weight_path=filled, **short).load_state_dict(state)
    for other in (None, saved(tmp_path, [HEADER, *(f"{row}1" for row in ROWS)])):
        with pytest.raises(rt.RetimeError, match="other loss weights"):
            loader_of(root, loss_weight_path=other, **short).load_state_dict(state)


def test_lerobots_scores_there_and_back(root, edited, cache, tmp_path, retime):
    copy = shutil.copytree(root, tmp_path / "arm")
    command = ["export-scores", copy, cache.path, "--repo-id", "me/arm"]
    assert retime(*command).status == retime(*command, "-o", copy / "a.parquet").status == 2
    assert retime(*command, "--write", "--score-name", "../a").status == 2
    assert snapshot(copy) == snapshot(root)
    assert retime(*command, "--write").status == retime(*command, "--write").status == 0
    path = copy / "scores/random.parquet"
    entry = edited | {"path": copy}
    assert rt.check(copy).ok == rt.check(root).ok
    for key in ("temporal_proposal_path", "loss_weight_path"):
        ours, theirs = (batch_of(entry, **{key: source}) for source in (cache.path, path))
        assert all((ours[name] == theirs[name]).all() for name in ours if name != "task")

    other = shutil.copytree(copy, tmp_path / "other")
    mixed = batch_of(entry, edited | {"path": other}, loss_weight_path=path)
    assert set(mixed["dataset_index"].tolist()) == {0, 1}
    with pytest.raises(rt.DataError, match="needs a column dataset_name"):
        loader_of(entry, edited | {"path": other}, loss_weight_path=shutil.copy(path, tmp_path))

    table = pq.read_table(path)
    pq.write_table(table.set_column(0, "index", pa.array(table["index"].to_numpy() + 1)), path)
    with pytest.raises(rt.DataError, match="have moved since"):
        loader_of(entry, loss_weight_path=path)
    pq.write_table(table.replace_schema_metadata(None), path)
    assert "another tool's" in retime(*command, "--write").err
    set_value(copy / "data/chunk-000/episode_000002.parquet", "action", 3, 0.5)
    assert "2 have changed" in retime(*command, "-o", tmp_path / "stale.parquet").err


@pytest.mark.parametrize("method", ["random", "idle"])
@pytest.mark.parametrize(("scored", "trained"), [(0, 1), (1, 0), (1, 2)])
def test_the_remedy_for_other_edits_works(root, edited, tmp_path, retime, method, scored, trained):
    (other := tmp_path / "other.json").write_text('{"episodes": {"2": {"cut": [[0, 4]]}}}')
    entries = [{"path": root}, edited, {"path": root, "edits": other}]
    cache = rt.score(rt.open_dataset(**entries[scored]), tmp_path / "cache", method=method)
    run = {"datasets": [entries[trained]], "temporal_proposal_path": cache.path}
    with pytest.raises(rt.RetimeError, match="The cache's edits are") as refusal:
        rt.DrawPlan.from_config(run)
    (command,) = (line for line in str(refusal.value).splitlines() if line.startswith("  retime"))
    for folder in (tmp_path / "new", cache.path):
        words = shlex.split(command.replace(str(cache.path), str(folder)))
        assert retime(*words[1:]).status == 0
        draws = rt.DrawPlan.from_config(run | {"temporal_proposal_path": folder}).update(0)
        for id, frame in zip(draws.episode.ravel(), draws.frame.ravel(), strict=True):
            assert frame in rt.open_cache(folder)["arm", id].keep_indices
