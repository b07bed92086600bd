"""What was stored with the release, and programs written against it, keep working.

The fixtures and the expected values are the release's own; see released/write.py, and for
0.2.0 released/additions.py, and for 0.3.0 released/version_2.py.
"""

import json
import re
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import retime_nb as rt
from retime_nb.demo.hub import stand_in_hub
from retime_nb.publishing.pushing import push_with
from retime_nb.sampling.plan import Draws
from retime_nb.trainers.run_records import other_draws

pytest.register_assert_rewrite("released.program")
from released import additions, jobs, program, version_2  # noqa: E402

RELEASED = Path(__file__).parents[1] / "released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
INTERFACES = [json.loads(path.read_text()) for path in sorted(RELEASED.rglob("interface.json"))]
STATES = json.loads((RELEASED / "stored/states.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")

# The runs of the release, after the changelog's steps for those that are repeated from the start.
UPGRADES = {name: {"remap": "next"} for name in ("next", "foreign", "starvla")}
UPGRADES["validation"] = {"validation_unit": "episode", "validation_seed": 3}
RUNS = {name: run | UPGRADES.get(name, {}) for name, run in jobs.RUNS.items()}

also_touched = pytest.mark.parametrize("stored", ["restored", "touched"], indirect=True)


@pytest.fixture(autouse=True)
def stored(request, tmp_path, monkeypatch):
    """Work in a copy of the stored files, whose sources have the release's file times or others."""
    root = shutil.copytree(RELEASED / "stored", tmp_path / "stored")
    for name in ("second", "fourth"):
        shutil.copytree(RELEASED / name, root / name)
    for path in [*root.rglob("retime_config.yaml"), *root.rglob("retime_cache.json")]:
        path.write_text(path.read_text().replace(jobs.WRITTEN_IN, str(root)))
    state = getattr(request, "param", "restored")
    jobs.set_file_times(root / "data", jobs.FILE_TIME + 10**12 * (state == "touched"))
    monkeypatch.chdir(root)
    return state


def assert_same(found, expected, tolerance=1e-5, place=""):
    """Floats may differ by rounding, and pixels by what decoders differ."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place} lacks {key}"
            if key == "pixels":
                np.testing.assert_allclose(found[key], value, atol=4, err_msg=place)
            else:
                assert_same(found[key], value, tolerance, f"{place}/{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), place
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, tolerance, f"{place}/{at}")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance), place
    else:
        assert found == expected, place


def contents(folder, pattern="[!.]*"):
    return {path: path.read_bytes() for path in Path(folder).rglob(pattern) if path.is_file()}


def appended(folder, before):
    """The entries that a folder's logs have gained. What they had must still be there."""
    after = contents(folder, "shard_*.jsonl")
    assert all(after[path].startswith(text) for path, text in before.items())
    tails = (text[len(before.get(path, b"")) :] for path, text in after.items())
    return [json.loads(line) for tail in tails for line in tail.splitlines()]


def scored_since(folder, before):
    return sorted((e["dataset_name"], e["trajectory_id"]) for e in appended(folder, before))


def change_actions(id):
    path = Path(f"data/arm/data/chunk-000/episode_{id:06d}.parquet")
    table = pq.ParquetFile(path).read()
    actions = pa.array(table["action"].to_pylist()[::-1], table["action"].type)
    pq.write_table(table.set_column(table.column_names.index("action"), "action", actions), path)


def change_video(id):
    """Give an episode the video of episode 1, the longest."""
    folder = Path("data/arm/videos/chunk-000", jobs.CAMERA)
    shutil.copyfile(folder / "episode_000001.mp4", folder / f"episode_{id:06d}.mp4")


def first_batches(config, **arguments):
    loader = rt.build_dataloader(config, **arguments)
    return {"length": len(loader), "batches": list(map(jobs.batch_values, islice(loader, 2)))}


# Score caches


@pytest.mark.parametrize("name", jobs.CACHES)
def test_a_cache_opens_whole_and_prunes(name, retime):
    folder, expected = f"caches/{name}", EXPECTED["caches"][name]
    before = contents(folder)
    assert_same(jobs.cache_values(rt.open_cache(folder)), expected)
    assert_same(json.loads(retime("status", folder, "--json").out), expected["counts"])

    assert retime("prune", folder, "-o", "all", "--ratio", 1).status == 0
    pruned = jobs.cache_values(rt.open_cache("all"))
    assert pruned["counts"] == expected["counts"]
    for key, record in expected["records"].items():
        everything = list(range(len(record["scores"])))
        assert_same(pruned["records"][key], record | {"keep_indices": everything, "ratio": 1.0})
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["vision", "events", "foreign", "half"])
def test_a_cache_is_reported_on(name, retime):
    assert retime("report", f"caches/{name}", "-o", "page.html", "--max-episodes", 1).status == 0
    page = Path("page.html").read_text()
    assert "arm" in page and re.search(r'd="M0.5,\d+ 1.5,[^"]*"><title>score<', page)


# The release's pause detector was wrong on real robots, so these two have other scores now.
CORRECTED = ("idle", "events")
UNCHANGED = [name for name in jobs.SCORINGS if name not in CORRECTED]


@also_touched
@pytest.mark.parametrize("name", UNCHANGED)
def test_scoring_again_adds_nothing(name, stored):
    before = contents(folder := f"caches/{name}", "shard_*.jsonl")
    assert_same(jobs.cache_values(jobs.score(name, folder)), EXPECTED["caches"][name])
    assert contents(folder, "shard_*.jsonl") == before


def test_a_cache_follows_its_dataset_to_another_place():
    shutil.copytree(RELEASED / "stored/caches/frameskip", "moved")
    before = contents("moved", "shard_*.jsonl")
    assert_same(
        jobs.cache_values(jobs.score("frameskip", "moved")), EXPECTED["caches"]["frameskip"]
    )
    assert contents("moved", "shard_*.jsonl") == before


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_changed_episode_is_scored_again(name):
    before = contents(folder := f"caches/{name}", "shard_*.jsonl")
    change_video(0)
    change_actions(1)
    jobs.score(name, folder)
    sees_video = name in ("vision", "own")
    assert scored_since(folder, before) == [("arm", 0)] * sees_video + [("arm", 1)]


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_new_cache_has_the_releases_scores(name):
    tolerance = 2e-3 if name == "vision" else 1e-5
    assert_same(jobs.cache_values(jobs.score(name, "new")), EXPECTED["caches"][name], tolerance)


@pytest.mark.parametrize("name", jobs.PRUNINGS)
def test_pruning_gives_the_same_and_adds_nothing(name):
    before = contents(folder := f"caches/{name}", "shard_*.jsonl")
    for target in (folder, "new"):
        assert_same(jobs.cache_values(jobs.prune(name, target)), EXPECTED["caches"][name])
    assert contents(folder, "shard_*.jsonl") == before


@also_touched
def test_a_half_filled_cache_is_finished(stored):
    half, before = rt.open_cache("caches/half"), contents("caches/half", "shard_*.jsonl")
    (failure,) = half.failures
    assert len(half) and half.missing and "action" in failure.cause
    lacking = sorted([*half.missing, (failure.dataset, failure.episode)])

    whole = jobs.cache_values(rt.score("data/arm", "caches/half", vision=False))
    assert scored_since("caches/half", before) == lacking
    assert whole["counts"] == {"done": 6, "failed": 0, "missing": 0}
    assert_same(EXPECTED["caches"]["frameskip"]["records"], whole["records"])


def test_required_draws_choose_the_episodes():
    cache = rt.score("data/arm", "new", method="uniform", required_draws="required.json")
    assert [id for _, id in cache] == EXPECTED["draws"]["plain"]["required_episodes"]["arm"]


# Draws, batches and what a run stores


@pytest.mark.parametrize("name", jobs.RUNS)
def test_draws_are_the_releases(name):
    assert jobs.draw_values(rt.DrawPlan.from_config(RUNS[name])) == EXPECTED["draws"][name]


@pytest.mark.parametrize("name", jobs.BATCHES)
def test_batches_are_the_releases(name):
    assert_same(first_batches(RUNS[name]), EXPECTED["batches"][name])


def test_validation_batches_are_the_releases():
    assert_same(first_batches(RUNS["validation"], split="validation"), EXPECTED["validation"])


@also_touched
@pytest.mark.parametrize("name", jobs.MANIFESTS)
def test_a_manifest_is_accepted(name, stored):
    before = contents("manifests")
    plan = rt.DrawPlan.from_config(jobs.with_manifest(name) | UPGRADES.get(name, {}))
    assert jobs.draw_values(plan) == EXPECTED["draws"][name]
    assert stored == "touched" or contents("manifests") == before


@pytest.mark.parametrize("change", [change_actions, change_video])
def test_a_manifest_notices_a_change_and_migrates(change):
    config = jobs.with_manifest("next") | {"temporal_proposal_path": None}
    change(2)
    with pytest.raises(rt.RetimeError, match=r"stale.*1 changed \(2\)"):
        rt.DrawPlan.from_config(config)
    config["valid_anchor_manifest_migration_path"] = config["valid_anchor_manifest_path"]
    with pytest.warns(rt.RetimeWarning, match=r"5 episodes unchanged, 1 changed \(2\)"):
        rt.DrawPlan.from_config(config | {"valid_anchor_manifest_path": "new.json"})


def test_a_run_notices_that_a_scored_episode_has_changed():
    change_actions(2)
    with pytest.raises(rt.RetimeError, match="--episodes 2"):
        rt.DrawPlan.from_config(jobs.RUNS["next"])


@also_touched
def test_a_runs_folder_rebuilds_its_batches(stored, retime):
    statistics = json.loads(Path("run/dataset_statistics.json").read_text())
    traced = retime("trace", "run/retime_config.yaml", "--step", 7, "--json")
    assert_same(json.loads(traced.out), EXPECTED["trace"])
    assert_same(first_batches("run/retime_config.yaml"), EXPECTED["batches"]["next"])
    assert_same(json.loads(Path("run/dataset_statistics.json").read_text()), statistics)


@pytest.mark.parametrize("name", jobs.STATES)
def test_a_state_resumes_at_its_draw(name):
    loader = rt.build_dataloader(jobs.RUNS[name])
    loader.load_state_dict(STATES[name])
    first = 100 * loader.plan.global_batch + 4
    assert next(iter(loader))["draw"].tolist() == list(range(first, first + 4))
    with pytest.raises(rt.RetimeError, match="seed"):
        rt.build_dataloader(jobs.RUNS[name] | {"seed": 1}).load_state_dict(STATES[name])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_brings_its_remap(workers):
    run = jobs.RUNS["next"] | {"num_workers": workers, "output_dir": "later"}
    loader = rt.build_dataloader(run)
    next(iter(loader))
    with pytest.warns(rt.RetimeWarning, match="`remap: next`, and keeps that"):
        loader.load_state_dict(STATES["next"])
    batch = next(iter(loader))
    for config in (RUNS["next"], "later/retime_config.yaml", run):
        plan = rt.DrawPlan.from_config(config)
        assert jobs.draw_values(plan) == EXPECTED["draws"]["next"]
    batches = [batch, *islice(loader, 5)]
    assert all(plan.draws(b["draw"]).frame.tolist() == b["frame_index"].tolist() for b in batches)
    with pytest.raises(rt.RetimeError, match="proposal is"):
        rt.build_dataloader(run | {"remap": "uniform"}).load_state_dict(STATES["next"])


def test_a_runs_folder_brings_its_remap_only_for_the_same_cache():
    run = jobs.RUNS["next"] | {"output_dir": "run"}
    assert jobs.draw_values(rt.DrawPlan.from_config(run)) == EXPECTED["draws"]["next"]
    for change in ({"temporal_proposal_path": "caches/events"}, {"seed": 1}, {"output_dir": None}):
        assert rt.DrawPlan.from_config(run | change).proposal.rule == "uniform"


def test_a_state_is_refused_for_other_anchors_or_another_proposal():
    with pytest.raises(rt.RetimeError, match="anchors"):
        loader = rt.build_dataloader(jobs.RUNS["plain"] | {"drop_n_last_frames": 1})
        loader.load_state_dict(STATES["plain"])
    change_actions(2)
    jobs.score("frameskip", "caches/frameskip")
    with pytest.raises(rt.RetimeError, match="proposal"):
        rt.build_dataloader(jobs.RUNS["next"]).load_state_dict(STATES["next"])


# Packs


@also_touched
@pytest.mark.parametrize("name", jobs.PACKS)
def test_a_pack_is_whole_and_loads(name, stored):
    before = contents(folder := f"packs/{name}", "*.arrow")
    assert_same(first_batches(RUNS[name] | {"pack_path": folder}), EXPECTED["batches"][name])
    packed = rt.pack(jobs.RUNS[name], folder, **jobs.PACKS[name])
    assert (packed.missing, packed.bytes) == (0, sum(map(len, before.values())))
    assert contents(folder, "*.arrow") == before


def test_frames_come_from_the_pack():
    """JPEG leaves traces, which frames from the video would not have."""
    config = jobs.RUNS["time"]
    packed, decoded = (
        next(iter(rt.build_dataloader(config | {"pack_path": path})))[jobs.CAMERA].float()
        for path in ("packs/time", None)
    )
    assert 0 < (packed - decoded).abs().mean() < 4


def test_a_pack_notices_a_changed_video():
    config, before = jobs.RUNS["next"] | {"pack_path": "packs/next"}, contents("packs/next")
    change_video(2)
    with pytest.raises(rt.RetimeError, match=r"stale.* 2 have changed"):
        rt.build_dataloader(config)
    rt.pack(config, "packs/next", **jobs.PACKS["next"])
    (added,) = contents("packs/next", "*.arrow").keys() - before.keys()
    with pa.ipc.open_file(str(added)) as file:
        assert file.num_record_batches == 1
    assert len(rt.build_dataloader(config)) == EXPECTED["batches"]["next"]["length"]


# Statistics


def test_statistics_are_the_releases():
    expected, stats = EXPECTED["statistics"], rt.compute_stats("data/arm", images="all")
    assert_same(jobs.stats_values(stats), expected["arm"])
    assert_same(jobs.stats_values(stats.episodes[1]), expected["episode"])
    mixed = rt.mixture_stats([rt.open_dataset(**d) for d in (jobs.ARM, jobs.PACKED)], [1, 2.5])
    assert_same(jobs.stats_values(mixed["new_embodiment"]), expected["mixture"])
    assert_same(jobs.measure(), expected["each"])


@also_touched
def test_measuring_again_adds_nothing(stored):
    before = contents("statistics", "shard_*.jsonl")
    assert_same(jobs.measure(work_dir="statistics"), EXPECTED["statistics"]["each"])
    assert appended("statistics", before) == []


def test_changed_episodes_are_measured_again():
    before = contents("statistics", "shard_*.jsonl")
    change_video(0)
    change_actions(3)
    assert_same(jobs.measure(work_dir="statistics"), jobs.measure())
    entries = appended("statistics", before)
    assert sorted((e["dataset"], e["episode"]) for e in entries) == [("arm", 0), ("arm", 3)]


# Conversions


@pytest.mark.parametrize("name", jobs.CONVERSIONS)
def test_a_finished_conversion_is_recognized(name):
    before, expected = contents(name, "*"), EXPECTED["conversions"][name]
    jobs.set_file_times(name)
    done = jobs.convert(name, name)
    assert done.finished and done.episodes == len(expected)
    assert contents(name, "*") == before
    assert {path.stat().st_mtime_ns for path in before} == {jobs.FILE_TIME}
    assert_same(jobs.dataset_values(name), expected)


@pytest.mark.parametrize("name", jobs.CONVERSIONS)
def test_a_new_conversion_has_the_releases_content(name):
    source, settings = jobs.CONVERSIONS[name]
    done = rt.convert(rt.open_dataset(**source), "new", keep_keys=True, **settings)
    assert_same(jobs.dataset_values(done.path), EXPECTED["conversions"][name])


@pytest.mark.parametrize("name", ["converted/arm", "data/buffer.zarr"])
def test_a_finished_conversion_notices_a_change(name):
    before = contents(name, "*")
    change_actions(3)
    with pytest.raises(rt.RetimeError, match="other files"):
        jobs.convert(name, name)
    assert contents(name, "*") == before


def test_an_unfinished_conversion_is_finished_from_its_parts():
    parts = sorted(Path("converted/unfinished/retime_unfinished/parts").glob("*/part.json"))
    for path in parts:  # a mark that would be lost if the episode were converted again
        path.write_bytes(path.read_bytes().replace(b'"copied"', b'"kept"'))
    changed, *kept = (int(path.parent.name) for path in parts)
    change_actions(changed)

    done = jobs.convert("converted/arm", "converted/unfinished")
    assert done.finished and kept
    assert done.cameras == {"kept": len(kept), "copied": 6 - len(kept)}
    found = jobs.dataset_values("converted/unfinished")
    assert found[changed]["actions"] == jobs.dataset_values("data/arm")[changed]["actions"]
    for id in set(range(6)) - {changed}:
        assert_same(found[id], EXPECTED["conversions"]["converted/arm"][id])


# Edit lists, and what was made through one


@also_touched
def test_the_second_releases_files_open_whole(stored, monkeypatch):
    # What that release called the frames of an edited episode's draws are now their rows.
    monkeypatch.setattr(Draws, "frame", property(lambda draws: draws.row))
    monkeypatch.setattr(Draws, "base_frame", property(lambda draws: draws.base_row))
    expected = json.loads(Path("second/expected.json").read_text())
    assert_same(additions.values(), expected)


def test_the_second_releases_jobs_have_nothing_to_add():
    def results():
        stored = contents("second", "shard_*.jsonl") | contents("second", "shard_*.arrow")
        # The takes of `curate` had no fingerprints, and are judged again; see test_curating.py.
        return {path: text for path, text in stored.items() if "curating" not in path.parts}

    before = results()
    with pytest.raises(rt.RetimeError, match=r"idle has changed since\. The cache trains as it"):
        additions.run_jobs()
    additions.run_jobs(scores=False)
    assert len(before) == 3 and results() == before


# Format version 2


@also_touched
def test_files_of_version_2_open_whole(stored):
    assert_same(version_2.values(), json.loads(Path("fourth/expected.json").read_text()))
    assert other_draws(Path("fourth/run"), rt.DrawPlan.from_config(version_2.RUN)) is None


def test_jobs_of_version_2_have_nothing_to_add():
    def results():
        stored = contents("fourth", "shard_*.jsonl") | contents("fourth", "shard_*.arrow")
        return {path: content for path, content in stored.items() if "curating" not in path.parts}

    before = results()
    takes = contents("fourth/curating", "shard_*.jsonl")
    version_2.run_jobs()
    assert len(before) == 5 and results() == before
    # Takes are judged again whenever the code that judges has changed, and the old lines stay.
    assert len(appended("fourth/curating", takes)) in (0, 6)


def test_copies_of_version_2_are_finished_updated_and_pushed():
    expected = json.loads(Path("fourth/expected.json").read_text())["copies"]["fourth/clean"]
    assert_same(
        jobs.dataset_values(version_2.convert("fourth/unfinished", "lerobot-v3").path), expected
    )

    edits = rt.open_edits(version_2.LISTS[1])
    edits[1].task = "wave"
    edits.save(version_2.LISTS[1])
    done = version_2.convert("fourth/clean", "lerobot-v3", update=True)
    assert done.changes.written == 1 and list(done.changes.cameras) == ["kept"]

    with stand_in_hub() as hub:
        hub.api.create_repo(version_2.REPOSITORY, repo_type="dataset", private=True)
        pushed = {path.name: content for path, content in contents("fourth/pushed").items()}
        hub.commit(version_2.REPOSITORY, pushed)
        assert (
            "README.md"
            in push_with(hub.api, done.path, version_2.REPOSITORY, False, False).uploaded
        )


# The interface


def released(section):
    """Each entry of a section, for each release that has it."""
    entries = [entry for interface in INTERFACES for entry in interface[section].items()]
    return pytest.mark.parametrize(("name", "promised"), entries, ids=[name for name, _ in entries])


@released("names")
def test_every_name_is_there(name, promised):
    assert set(promised) <= set(rt.__all__)


# This now defaults to an earlier list's setting, and without one to what it did.
FROM_THE_LIST = {("curate", "strength")}


@released("parameters")
def test_a_function_takes_the_releases_arguments(name, promised):
    present = jobs.parameters(name)
    by_name = {parameter[0]: parameter for parameter in present}
    kinds = {kind for _, kind, _ in present}
    for at, (parameter, kind, default) in enumerate(promised):
        if kind == "VAR_POSITIONAL":
            assert kind in kinds
        elif kind == "POSITIONAL_OR_KEYWORD":
            assert present[at][:2] == [parameter, kind]
        elif kind == "KEYWORD_ONLY":  # the program passes each of them, and each setting
            assert parameter in by_name or "VAR_KEYWORD" in kinds
        if default is not None and parameter in by_name and (name, parameter) not in FROM_THE_LIST:
            assert by_name[parameter][2] == default, parameter
    required = {
        parameter for parameter, kind, default in present if default is None and "VAR" not in kind
    }
    assert required <= {parameter for parameter, _, default in promised if default is None}


@released("flags")
def test_a_command_takes_the_releases_flags(name, promised, retime):
    assert_same(jobs.flags(retime(name, "--help").out), promised)


def test_config_keys_keep_their_defaults():
    present = jobs.config_defaults()
    for interface in INTERFACES:
        assert_same(present, interface["config"])


@released("notebooks")
def test_a_job_notebook_takes_the_releases_parameters(name, promised):
    assert set(promised) <= set(jobs.notebook_parameters(name))


@pytest.mark.parametrize("part", program.IN_PYTHON, ids=lambda part: part.__name__)
def test_a_program_for_the_release_runs(part):
    part()


@pytest.mark.parametrize("part", program.IN_A_SHELL, ids=lambda part: part.__name__)
def test_a_script_for_the_release_runs(part, retime):
    def run(line, status=0):
        result = retime(*line.split())
        assert result.status == status, result.err
        return result

    part(run)
