"""Write `stored/`, `expected.json` and `interface.json` with the release, commit 3600306.

Only that commit may run this, since the tests hold later ones to what it wrote. Check it out to
RELEASE with an environment of its own, and from the root of this checkout run

    PYTHONPATH=RELEASE/tests:tests RELEASE/.venv/bin/python tests/released/write.py
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from itertools import islice
from pathlib import Path

import builders
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from released import jobs

import retime_nb as rt

HERE = Path(__file__).resolve().parent
LENGTHS = (20, 31, 25, 18, 22, 27)
TASKS = ("pick the cube", "push the café's door")
METHODS = [
    *["Dataset.episode", "Episode.frames", "Episode.window", "Episode.video_span"],
    *["ScoreCache.status", "DrawPlan.from_config", "DrawPlan.draws", "DrawPlan.update"],
    *["DrawPlan.required_episodes", "Normalizer.from_stats", "Normalizer.inverse"],
]


def retime(*arguments):
    command = [Path(sys.executable).with_name("retime"), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_arm(root):
    builders.make_dataset(root, LENGTHS)
    entries = []
    for id, length in enumerate(LENGTHS):
        actions = builders.actions_of(id, length)
        actions[3:8] = actions[3]  # a pause
        rows = builders.rows_of(id, length) | {
            "action": pa.array(list(actions)),
            "task_index": np.full(length, id % 2),
            "note": [f"take {id}"] * length,
        }
        pq.write_table(pa.table(rows), builders.data_file(root, id), store_schema=False)
        entries.append({"episode_index": id, "tasks": [TASKS[id % 2]], "length": length})
    builders.write_lines(root / "meta/episodes.jsonl", entries)
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    builders.write_lines(root / "meta/tasks.jsonl", tasks)
    features = json.loads((root / "meta/info.json").read_text())["features"]
    builders.edit_info(root, features=features | {"note": {"dtype": "string", "shape": [1]}})


def small_frames(id, length, step=8):
    return np.stack([builders.numbered(1000 * id + row)[::step, ::step] for row in range(length)])


def write_droid(folder):
    episodes = []
    for id, path in enumerate(["lab/failure/0", "lab/success/1"]):
        actions = builders.actions_of(10 + id, 3)
        steps = {
            "action": actions,
            "action_dict/cartesian_velocity": actions[:, :6],
            "action_dict/gripper_position": actions[:, 6:],
            "observation/cartesian_position": actions[:, :6],
            "observation/gripper_position": actions[:, 6:],
            "language_instruction": np.full(3, TASKS[0]),
        }
        for camera in ("exterior_image_1", "exterior_image_2", "wrist_image"):
            steps[f"observation/{camera}_left"] = small_frames(id, 3)
        about = {"episode_metadata/file_path": np.array([path])}
        episodes.append({f"steps/{key}": values for key, values in steps.items()} | about)
    import_module("retime_nb.demo.other_formats").write_rlds(folder, "droid", [episodes])


def write_sources():
    write_arm(Path("data/arm"))
    builders.make_dataset(
        Path("data/packed"),
        (16, 19),
        "v3.0",
        video_fps=20,
        timestamps=lambda length: np.arange(length) / 10 + 0.02 * (np.arange(length) == 9),
    )
    write_droid(Path("data"))
    with h5py.File("data/lift.hdf5", "w") as file:
        for id in range(2):
            file[f"data/demo_{id}/actions"] = builders.actions_of(20 + id, 9)
            frames = small_frames(id, 9, step=4)
            file.create_dataset(f"data/demo_{id}/obs/front_image", data=frames, compression="gzip")
    jobs.set_file_times("data")


def write_conversions():
    for name in jobs.CONVERSIONS:
        jobs.convert(name, name)
        jobs.set_file_times("data")
    rt.convert("data/arm", "converted/unfinished", "lerobot-v3", shard_count=2, shard_index=0)


def write_caches():
    for name in jobs.SCORINGS:
        jobs.score(name, f"caches/{name}")
    lines = Path("caches/frameskip/shard_00_of_01.jsonl").read_text().splitlines()
    derived = ("revision", "fingerprint", "cues", "black_frames")
    entries = [{k: v for k, v in json.loads(line).items() if k not in derived} for line in lines]
    Path("caches/foreign").mkdir()
    builders.write_lines(Path("caches/foreign/shard_00_of_01.jsonl"), entries[: len(LENGTHS)])
    for name in jobs.PRUNINGS:
        jobs.prune(name, f"caches/{name}")

    # One of two shards runs, while an episode of it is damaged.
    id = min(int(part.name) for part in Path("converted/unfinished").glob("*/parts/[0-9]"))
    whole = (path := builders.data_file(Path("data/arm"), id)).read_bytes()
    builders.set_value(path, "action", 2, float("nan"))
    rt.score("data/arm", "caches/half", vision=False, shard_count=2, shard_index=0)
    path.write_bytes(whole)
    jobs.set_file_times("data")


def write_training_files():
    weights = [[float(row % 4) for row in range(length)] for length in LENGTHS]
    table = {"dataset_name": ["arm"] * 6, "trajectory_id": range(6), "weights": weights}
    pq.write_table(pa.table(table), "weights.parquet")
    for name in jobs.MANIFESTS:
        rt.DrawPlan.from_config(jobs.with_manifest(name))
    for name, settings in jobs.PACKS.items():
        rt.pack(jobs.RUNS[name], f"packs/{name}", **settings)
    rt.build_dataloader(jobs.RUNS["next"] | {"output_dir": "run", "pack_path": "packs/next"})
    states = {}
    for name in jobs.STATES:
        loader = rt.build_dataloader(jobs.RUNS[name], start_step=100)
        next(iter(loader))
        states[name] = loader.state_dict()
    Path("states.json").write_text(json.dumps(states, indent=1) + "\n")
    Path("plain.yaml").write_text(yaml.safe_dump(jobs.RUNS["plain"]))
    retime("plan", "plain.yaml", "--steps", 1, "-o", "required.json")


def first_batches(config, **arguments):
    loader = rt.build_dataloader(config, **arguments)
    return {"length": len(loader), "batches": list(map(jobs.batch_values, islice(loader, 2)))}


def expected():
    stats = rt.compute_stats("data/arm", images="all")
    mixed = rt.mixture_stats([rt.open_dataset(**d) for d in (jobs.ARM, jobs.PACKED)], [1, 2.5])
    return {
        "caches": {n: jobs.cache_values(rt.open_cache(f"caches/{n}")) for n in jobs.CACHES},
        "draws": {n: jobs.draw_values(rt.DrawPlan.from_config(c)) for n, c in jobs.RUNS.items()},
        "batches": {name: first_batches(jobs.RUNS[name]) for name in jobs.BATCHES},
        "validation": first_batches(jobs.RUNS["validation"], split="validation"),
        "trace": json.loads(retime("trace", "run/retime_config.yaml", "--step", 7, "--json")),
        "statistics": {
            "each": jobs.measure(work_dir="statistics", shard_count=2),
            "arm": jobs.stats_values(stats),
            "episode": jobs.stats_values(stats.episodes[1]),
            "mixture": jobs.stats_values(mixed["new_embodiment"]),
        },
        "conversions": {name: jobs.dataset_values(name) for name in jobs.CONVERSIONS},
    }


def interface(methods=(), commands=jobs.COMMANDS, more_jobs=()):
    functions = [name for name in rt.__all__ if inspect.isfunction(getattr(rt, name))]
    notebooks = [f"{job}_shard" for job in ("convert", "pack", "score", "stats", *more_jobs)]
    return {
        "names": {"all": rt.__all__},
        "parameters": {name: jobs.parameters(name) for name in [*functions, *METHODS, *methods]},
        "flags": {command: jobs.flags(retime(command, "--help")) for command in commands},
        "config": jobs.config_defaults(),
        "notebooks": {name: jobs.notebook_parameters(name) for name in notebooks},
    }


def save(name, sections):
    """JSON with a line per entry of a section."""
    blocks = []
    for title, section in sections.items():
        compact = {key: json.dumps(value, separators=(",", ":")) for key, value in section.items()}
        lines = ",\n".join(f'  "{key}": {text}' for key, text in compact.items())
        blocks.append(f' "{title}": {{\n{lines}\n }}')
    (HERE / name).write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    release = Path(rt.__file__).parent
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=release, text=True)
    assert commit.startswith("3600306"), f"{release} is not the release."
    Path(jobs.WRITTEN_IN).mkdir()
    try:
        with tempfile.TemporaryDirectory() as os.environ["RETIME_CACHE_DIR"]:
            os.chdir(jobs.WRITTEN_IN)
            write_sources()
            write_conversions()
            write_caches()
            write_training_files()
            save("expected.json", expected())
            save("interface.json", interface())
        shutil.rmtree(HERE / "stored", ignore_errors=True)
        unwanted = shutil.ignore_patterns("*.ipynb", "*lock", "defaults")
        shutil.copytree(jobs.WRITTEN_IN, HERE / "stored", ignore=unwanted)
    finally:
        shutil.rmtree(jobs.WRITTEN_IN)
