"""The jobs that the release ran to write `stored/`, and their results as plain values.

Paths are relative, so the working folder must be a copy of `stored/`.
"""

import hashlib
import inspect
import json
import operator
import os
import re
from importlib.resources import files
from pathlib import Path

import numpy as np
import yaml

import retime_nb as rt

WRITTEN_IN = "/tmp/retime-release"
FILE_TIME = 1_700_000_000_123_456_000  # of every source file, in nanoseconds
CAMERA = "observation.images.top"

ARM = {"path": "data/arm"}  # LeRobot v2.1, with two tasks and a text column
PACKED = {"path": "data/packed", "align": "time"}  # v3.0, whose video is faster than its rows
DROID = {"path": "data/droid/1.0.0", "name": "droid", "fps": 15}
LIFT = {"path": "data/lift.hdf5", "fps": 20}
BUFFER = {"path": "data/buffer.zarr"}  # itself a conversion
EVERY_FORMAT = [ARM, PACKED, DROID, LIFT, BUFFER]

SCORINGS = {
    "frameskip": (EVERY_FORMAT, {"vision": False}),
    "vision": ([ARM | {"episodes": [0, 1]}, PACKED, LIFT], {"visual_frames": 3}),
    "events": ([ARM], {"method": "events", "ratio": 0.3}),
    "idle": ([ARM], {"method": "idle", "gripper_dims": [6], "action_type": "position"}),
    "uniform": ([ARM], {"method": "uniform", "min_keep": 3}),
    "random": ([ARM], {"method": "random", "seed": 7, "max_gap": 6}),
    "own": (EVERY_FORMAT, {"method": "released.scorer:reach"}),
}
PRUNINGS = {
    "pruned": ("vision", {"ratio": 0.5, "weights": (0.2, 0.7, 0.1), "gripper_boost": 1}),
    "imported": ("foreign", {"ratio": 0.4}),
}
CACHES = [*SCORINGS, *PRUNINGS, "foreign", "half"]

_SMALL = {"per_device_batch_size": 4, "num_workers": 0}
_WINDOWS = {"delta_timestamps": {"action": [0, 0.1, 0.2], CAMERA: [-0.1, 0]}}
_MIXTURE = _SMALL | {"datasets": [ARM, PACKED | {"weight": 2.5}], "seed": 3}
RUNS = {
    "plain": _SMALL | {"datasets": [ARM]},
    "mixture": _MIXTURE | {"gradient_accumulation_steps": 2},
    "replacement": _MIXTURE | {"replacement": True, "expected_world_size": 3},
    "unbalanced": _MIXTURE
    | {"replacement": True, "balance_dataset_weights": False, "balance_trajectory_weights": False},
    "validation": _MIXTURE | {"validation_fraction": 0.34, "drop_n_last_frames": 2},
    "next": _SMALL
    | _WINDOWS
    | {"datasets": [ARM], "temporal_proposal_path": "caches/frameskip", "image_size": [16, 16]}
    | {"warmup_steps": 1, "pruned_per_full": 2, "normalize": {"action": "quantile"}},
    "uniform": _SMALL
    | {"datasets": [ARM], "temporal_proposal_path": "caches/events", "pruned_per_full": None},
    "remapped": _MIXTURE | {"temporal_proposal_path": "caches/frameskip", "remap": "uniform"},
    "foreign": _SMALL | {"datasets": [ARM], "temporal_proposal_path": "caches/foreign"},
    "weights": _SMALL | {"datasets": [ARM], "temporal_proposal_path": "weights.parquet"},
    "time": _SMALL
    | _WINDOWS
    | {"datasets": [PACKED], "window_align": "time", "tolerance_s": 0.015, "pad": False}
    | {"image_size": [16, 16], "image_dtype": "uint8"},
    "starvla": _SMALL
    | {
        "datasets": [
            ARM | {"state_keys": ["observation.state"], "embodiment": "arm"},
            *(entry | {"embodiment": f"other_{at}"} for at, entry in enumerate(EVERY_FORMAT[1:])),
        ],
        "sample_format": "starvla",
        "delta_timestamps": {"action": [0, 0.2]},
        "temporal_proposal_path": "caches/frameskip",
        "image_size": [8, 8],
        "per_device_batch_size": 12,
    },
}
PACKS = {"next": {"quality": 90}, "time": {"all_frames": True}, "starvla": {"lossless": True}}
MANIFESTS = ["next", "time", "starvla"]
STATES = ["plain", "mixture", "next", "weights"]
BATCHES = ["plain", "next", "time", "starvla"]

_ONE = {"to": "lerobot-v2.1", "num_episodes": 1}
CONVERSIONS = {
    "data/buffer.zarr": (
        ARM | {"episodes": [3]},
        {"to": "zarr", "drop": ["observation.state", "note"]},
    ),
    "converted/arm": (ARM, {"to": "lerobot-v3"}),
    "converted/packed": (PACKED | {"fps": 10}, _ONE | {"codec": "h264", "crf": 28}),
    "converted/droid": (DROID, _ONE | {"preset": "droid", "success_only": True}),
    "converted/lift": (LIFT, _ONE | {"rename": {"actions": "action"}}),
    "converted/buffer": (BUFFER, _ONE | {"drop": CAMERA}),
}
COMMANDS = [
    *["demo", "convert", "info", "check", "stats", "plan", "score", "status", "prune", "report"],
    *["pack", "trace", "lerobot-train"],
]


def set_file_times(folder, time=FILE_TIME):
    for path in Path(folder).rglob("*"):
        os.utime(path, ns=(time, time))


def score(name, output_dir):
    sources, settings = SCORINGS[name]
    return rt.score([rt.open_dataset(**source) for source in sources], output_dir, **settings)


def prune(name, output_dir):
    source, changes = PRUNINGS[name]
    return rt.prune(f"caches/{source}", output_dir, **changes)


def convert(name, target):
    source, settings = CONVERSIONS[name]
    return rt.convert(rt.open_dataset(**source), target, **settings)


def measure(**effort):
    """The statistics of each source, as an embodiment of its own."""
    datasets = [rt.open_dataset(**source) for source in EVERY_FORMAT]
    stats = rt.mixture_stats(datasets, embodiments=[d.name for d in datasets], **effort)
    return {name: stats_values(column) for name, column in stats.items()}


def with_manifest(name):
    return RUNS[name] | {"valid_anchor_manifest_path": f"manifests/{name}.json"}


def rounded(values):
    """A flat list, with floats cut to seven digits."""
    flat = np.asarray(values).ravel().tolist()
    return [float(f"{value:.7g}") if isinstance(value, float) else value for value in flat]


def array_values(value):
    """An array's type, shape and values. Of pictures, the brightness of 4 x 4 blocks."""
    array = np.asarray(value)
    found = {"dtype": "text" if array.dtype.kind in "OU" else array.dtype.name}
    found["shape"] = list(array.shape)
    if array.ndim < 3 or 3 not in (array.shape[-1], array.shape[-3]) or array.shape[-2] < 8:
        return found | {"values": rounded(array)}
    grey = array.mean(-1 if array.shape[-1] == 3 else -3) * (1 if array.dtype == "uint8" else 255)
    blocks = grey.reshape(-1, 4, grey.shape[-2] // 4, 4, grey.shape[-1] // 4).mean((2, 4))
    return found | {"pixels": rounded(blocks.round().astype(int))}


def batch_values(batch):
    if isinstance(batch, list):
        return [batch_values(sample) for sample in batch]
    return {key: array_values(value) for key, value in batch.items()}


def cache_values(cache):
    records = {
        f"{record.dataset}:{record.episode}": {
            "scores": rounded(record.scores),
            "keep_indices": rounded(record.keep_indices),
            "protected_indices": rounded(record.protected_indices),
            "ratio": record.ratio,
        }
        for record in cache.values()
    }
    counts = {"done": len(cache), "failed": len(cache.failures), "missing": len(cache.missing)}
    return {"keys": list(records), "records": records, "counts": counts}


def draw_values(plan):
    """Some draws in full, and a hash of many."""
    columns = ("dataset", "episode", "base_frame", "frame", "pruned", "stayed")
    some = plan.draws([*range(20), 1000, 10**6 + 1, 2**32 + 5, 10**15, 2**62 - 1])
    many = plan.draws(np.concatenate([np.arange(5000), 2**40 + 977 * np.arange(5000)]))
    text = json.dumps([getattr(many, column).tolist() for column in columns])
    return {column: rounded(getattr(some, column)) for column in columns} | {
        "many": hashlib.sha256(text.encode()).hexdigest(),
        "update": plan.update(11).frame.tolist(),
        "required_episodes": plan.required_episodes(1),
        "validation_episodes": plan.validation_episodes,
        "left_out": plan.left_out,
    }


def stats_values(stats):
    """The statistics of the action, and of the first camera."""
    cameras = [key for key in stats if np.ndim(stats[key]["mean"]) == 3]
    found = {name: rounded(values) for name, values in stats["action"].items()}
    return found | {"pixels": [rounded(255 * stats[key]["mean"]) for key in cameras[:1]]}


def dataset_values(path):
    """Of each episode: its task, a hash of its actions, and the last frame of each camera."""
    dataset = rt.open_dataset(path)
    return [
        {
            "task": episode.task,
            "actions": hashlib.sha256(episode.actions.astype("<f2").tobytes()).hexdigest()[:16],
            "frames": {
                camera: array_values(episode.frames(camera, [len(episode) - 1]))
                for camera in dataset.cameras
            },
        }
        for episode in dataset
    ]


def parameters(name):
    """The name, kind and default of each parameter of a public function or method."""
    found = inspect.signature(operator.attrgetter(name)(rt)).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]


def flags(help_text):
    """Each flag in a command's help, and whether it takes a value."""
    options = re.findall(r"^  ((?:--?[\w-]+(?:, | / )?)+)( \S)?", help_text, re.MULTILINE)
    return {flag: bool(value) for flags, value in options for flag in re.findall(r"-[\w-]+", flags)}


def config_defaults():
    """Every key of a run config and of a dataset in it, with its default."""
    rt.build_dataloader({"datasets": [ARM], "output_dir": "defaults"})
    text = Path("defaults/retime_config.yaml").read_text()
    return yaml.safe_load(text.replace(f"{Path.cwd()}/", ""))


def notebook_parameters(name):
    cells = json.loads((files("retime_nb.jobs") / f"{name}.ipynb").read_text())["cells"]
    (cell,) = (cell for cell in cells if "parameters" in cell["metadata"].get("tags", ()))
    return re.findall(r"^(\w+)\s*[:=]", "".join(cell["source"]), re.MULTILINE)
