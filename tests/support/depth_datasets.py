"""Datasets with depth in each way that it is stored, and with LeRobot's messages."""

import io
import json

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from buffers_and_batches import buffer
from builders import (
    CAMERA,
    PACKED_DATA,
    actions_of,
    data_file,
    edit_columns,
    edit_info,
    make_dataset,
    numbered,
    video_file,
)
from PIL import Image

from retime_nb.demo.other_formats import write_rlds

DEPTH = "observation.images.depth"


SETTINGS = {"video.depth_min": 0.1, "video.depth_max": 6.0, "video.shift": 2.0}


def numbers(episode):
    ramp = np.add.outer(np.arange(32) * 10, np.arange(40) * 5)[..., None]
    return np.stack([ramp + 500 + 400 * episode + 50 * row for row in range(6)]).astype("u2")


def decoded(codes):
    """Metres, by LeRobot's formula."""
    return np.exp(np.log(2.1) + codes / 4095 * (np.log(8.0) - np.log(2.1))) - 2


def declare(root, **features):
    stated = json.loads((root / "meta/info.json").read_text())["features"]
    edit_info(root, features=features | stated)


def in_video(root, codec, pixels, info, container="mp4"):
    make_dataset(root, (6, 6))
    for id in range(2):
        path = root / str(video_file(root, id)).replace(CAMERA, DEPTH)
        path.parent.mkdir(exist_ok=True)
        with av.open(str(path), "w", format=container) as file:
            options = {"g": "2", "x265-params": "lossless=1:log-level=none:pools=none"}
            stream = file.add_stream(codec, 10, options=options)
            stream.height, stream.width, stream.pix_fmt = 32, 40, pixels
            for depths in numbers(id):
                frame = av.VideoFrame(40, 32, pixels)
                spare = frame.planes[0].line_size // 2 - 40
                frame.planes[0].update(np.pad(depths[..., 0], ((0, 0), (0, spare))).tobytes())
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
    info = info | {"video.pix_fmt": pixels}
    declare(root, **{DEPTH: {"dtype": "video", "shape": [32, 40, 1], "info": info}})
    return root


def in_images(root, values, kind, info):
    def cell(frame):
        Image.fromarray(frame[..., 0]).save(file := io.BytesIO(), kind)
        return {"bytes": file.getvalue(), "path": None}

    make_dataset(root, (6, 6))
    for id in range(2):
        cells = list(map(cell, values(id)))
        edit_columns(data_file(root, id), **{DEPTH: lambda _, cells=cells: cells})
    declare(root, **{DEPTH: {"dtype": "image", "shape": [32, 40, 1], "info": info}})
    return root


def in_hdf5(path, values):
    with h5py.File(path, "w") as file:
        for id in range(2):
            demo = file.create_group(f"data/demo_{id}")
            demo["actions"], demo[DEPTH] = actions_of(id, 6), values(id)
            demo[CAMERA] = [numbered(row) for row in range(6)]
            demo[DEPTH].attrs["unit"], demo[DEPTH].attrs["sensor"] = "m", "D435"
    return path


def metres(id):
    return (numbers(id) / 1000).astype("f4")


def stored_as(way, folder):
    """A dataset, the values of each episode, and their unit."""
    marked = {"is_depth_map": True, "sensor": "D435"}
    if way == "codes in mm":
        root = in_video(folder, "libx265", "gray12le", marked | SETTINGS | {"depth_unit": "mm"})
        return root, lambda id: np.rint(decoded(numbers(id)) * 1000), "mm"
    if way == "codes in m":
        root = in_video(folder, "libx265", "gray12le", marked | SETTINGS | {"depth_unit": "m"})
        return root, lambda id: decoded(numbers(id)).astype("f4"), "m"
    if way == "unmarked video":
        return in_video(folder, "ffv1", "gray16le", {}, "matroska"), numbers, ""
    if way == "png":
        return in_images(folder, numbers, "png", marked | {"depth_unit": "mm"}), numbers, "mm"
    if way == "unmarked png":
        return in_images(folder, numbers, "png", {}), numbers, ""
    if way == "tiff":
        return in_images(folder, metres, "tiff", marked | {"depth_unit": "m"}), metres, "m"
    if way == "hdf5":
        return in_hdf5(folder.with_suffix(".h5"), lambda id: metres(id)[..., 0]), metres, "m"
    if way == "zarr":
        return buffer(folder, **{f"data/{DEPTH}": np.vstack([numbers(0), numbers(1)])}), numbers, ""
    episodes = [
        {"steps/action": actions_of(id, 6), f"steps/{DEPTH}": metres(id)[..., 0]} for id in (0, 1)
    ]
    return write_rlds(folder, "rlds", [episodes]), metres, ""


SAY = {"type": "function", "function": {"name": "say", "arguments": {"text": "gleich"}}}


UNSET = {"camera": None, "tool_calls": None}


PLAN = [
    {"role": "assistant", "content": text, "style": "subtask", "timestamp": time} | UNSET
    for text, time in [("reach", 0.0), ("grasp", 0.25), ("lift", 0.5)]
]


EVENTS = {
    3: [{"role": "user", "content": "where?", "style": "vqa"} | UNSET | {"camera": CAMERA}],
    6: [{"role": "assistant", "content": None, "style": None} | UNSET | {"tool_calls": [SAY]}],
}


def annotated(root, subtasks=("reach", "lower")):
    """Two episodes of eight rows, of which only the first has events."""
    make_dataset(root, (8, 8), "v3.0")
    events = json.loads(json.dumps([EVENTS.get(row, []) for row in range(16)]))
    events[6][0]["tool_calls"] = [json.dumps(SAY)]
    edit_columns(
        root / PACKED_DATA,
        language_persistent=lambda _: [PLAN] * 16,
        language_events=lambda _: events,
        subtask_index=lambda _: [-1, 0, 0, 0, 1, 1, 1, 1] * 2,
    )
    table = pa.table({"subtask_index": [0, 1], "__index_level_0__": list(subtasks)})
    pq.write_table(table, root / "meta/subtasks.parquet")
    language, number = {"dtype": "language", "shape": [1]}, {"dtype": "int64", "shape": [1]}
    declare(root, language_persistent=language, language_events=language, subtask_index=number)
    edit_info(root, tools=[{"type": "function"}])
    return root
