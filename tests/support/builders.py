"""LeRobot datasets written without ReTime's own writer, with frames that show their number."""

import io
import json
import os
import shutil
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

os.environ.setdefault("SVT_LOG", "1")

CAMERA = "observation.images.top"
CODECS = {
    "h264-b-frames": ("libx264", {"g": "12", "bf": "3", "x264-params": "b-adapt=0:scenecut=0"}),
    "h264-long-gop": ("libx264", {"g": "250", "x264-params": "scenecut=0"}),
    "h264-open-gop": (
        "libx264",
        {"g": "10", "bf": "3", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    ),
    "av1": ("libsvtav1", {"g": "2"}),
    "av1-long-gop": ("libsvtav1", {"g": "40"}),
    "mpeg4": ("mpeg4", {"g": "12", "bf": "2", "sc_threshold": "1000000000", "b": "2M"}),
}


def numbered(number):
    """A 64 x 64 frame whose sixteen squares are the bits of `number`."""
    bits = (number >> np.arange(16) & 1).reshape(4, 4, 1) * 200 + 25
    return bits.astype(np.uint8).repeat(16, 0).repeat(16, 1).repeat(3, 2)


def shown(frames):
    """The numbers that frames show."""
    bits = np.asarray(frames)[:, 8::16, 8::16, 1].reshape(len(frames), 16) > 125
    return (bits @ (1 << np.arange(16))).tolist()


def played(root):
    """The numbers on all frames of all videos, as a plain player shows them."""
    numbers = []
    for path in sorted(root.rglob("*.mp4")):
        with av.open(str(path)) as container:
            numbers += shown(
                [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
            )
    return numbers


def recorded_frames(episode):
    """The frames of its source that a converted episode says it has."""
    ranges = episode.metadata["source_frames"].split(",")
    return [frame for span in ranges for frame in range(*map(int, span.split(":")))]


def write_video(path, frames, fps=10, codec="h264-b-frames", pts=None, **container_options):
    """`pts` are in milliseconds, for a rate that varies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name, options = CODECS[codec]
    if name not in av.codecs_available:  # old PyAV wheels have the other AV1 encoder
        name, options = "libaom-av1", {**options, "cpu-used": "8"}
    with av.open(str(path), "w", options=container_options) as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream(name, rate, options=dict(options))
        stream.height, stream.width, stream.pix_fmt = 64, 64, "yuv420p"
        if pts is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for position, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts = position if pts is None else pts[position]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def actions_of(episode, length, width=7):
    rng = np.random.default_rng(episode)
    actions = rng.normal(0, 0.02, (length, width)).cumsum(axis=0)
    actions[:, -1] = np.arange(length) > length // 2
    return actions.astype(np.float32)


def rows_of(episode, length, fps=10, width=7):
    values = pa.array(actions_of(episode, length, width).ravel())
    vectors = pa.ListArray.from_arrays(pa.array(np.arange(length + 1) * width, pa.int32()), values)
    return {
        "action": vectors,
        "observation.state": vectors,
        "timestamp": (np.arange(length) / fps).astype(np.float32),
        "frame_index": np.arange(length),
        "episode_index": np.full(length, episode),
        "task_index": np.zeros(length, np.int64),
    }


def png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "png")
    return buffer.getvalue()


def write_table(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def write_lines(path, entries):
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))


def make_dataset(
    root,
    lengths=(20, 31, 25),
    version="v2.1",
    camera="video",
    codec="h264-b-frames",
    fps=10,
    video_fps=None,
    timestamps=None,
    width=7,
):
    """Frame i of episode e shows 1000 e + i. `camera` is "video", "image" or None."""
    packed, video_fps = version == "v3.0", video_fps or fps
    (root / "meta").mkdir(parents=True)
    tables, entries, footage = [], [], []
    for episode, length in enumerate(lengths):
        rows = rows_of(episode, length, fps, width)
        count = round(length * video_fps / fps) if camera else 0
        frames = [numbered(1000 * episode + i) for i in range(count)]
        if timestamps:
            rows["timestamp"] = np.asarray(timestamps(length), np.float32)
        if camera == "image":
            rows[CAMERA] = [{"bytes": png(frame), "path": None} for frame in frames]
        entry = {"episode_index": episode, "tasks": ["count"], "length": length}
        if packed:
            first = sum(lengths[:episode])
            entry |= {"dataset_from_index": first, "dataset_to_index": first + length}
            entry |= {"data/chunk_index": 0, "data/file_index": 0}
            if camera == "video":
                start, end = len(footage) / video_fps, (len(footage) + count) / video_fps
                place = {"chunk_index": 0, "file_index": 0}
                place |= {"from_timestamp": start, "to_timestamp": end}
                entry |= {f"videos/{CAMERA}/{key}": value for key, value in place.items()}
            footage += frames
            tables.append(pa.table(rows))
        else:
            write_table(data_file(root, episode), pa.table(rows))
            if camera == "video":
                write_video(video_file(root, episode), frames, video_fps, codec)
        entries.append(entry)
    if packed:
        write_table(root / PACKED_DATA, pa.concat_tables(tables), row_group_size=17)
        write_table(root / EPISODE_TABLE, pa.Table.from_pylist(entries))
        write_table(root / "meta/tasks.parquet", pa.table({"task_index": [0], "task": ["count"]}))
        if camera == "video":
            write_video(root / PACKED_VIDEO, footage, video_fps, codec)
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        video = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    else:
        write_lines(root / "meta/episodes.jsonl", entries)
        write_lines(root / "meta/tasks.jsonl", [{"task_index": 0, "task": "count"}])
        data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        video = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    vector = {"dtype": "float32", "shape": [width]}
    features = {"action": vector, "observation.state": vector}
    if camera:
        features[CAMERA] = {"dtype": camera, "shape": [64, 64, 3]}
    info = {"codebase_version": version, "fps": fps, "chunks_size": 1000, "features": features}
    info |= {"total_episodes": len(lengths), "data_path": data, "video_path": video}
    (root / "meta/info.json").write_text(json.dumps(info, indent=2))
    return root


PACKED_DATA = "data/chunk-000/file-000.parquet"
PACKED_VIDEO = f"videos/{CAMERA}/chunk-000/file-000.mp4"
EPISODE_TABLE = "meta/episodes/chunk-000/file-000.parquet"


def data_file(root, episode):
    return root / f"data/chunk-{episode // 1000:03d}/episode_{episode:06d}.parquet"


def video_file(root, episode):
    return root / f"videos/chunk-{episode // 1000:03d}/{CAMERA}/episode_{episode:06d}.mp4"


def edit_info(root, **changes):
    path = root / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def name_action(root, names):
    features = json.loads((root / "meta/info.json").read_text())["features"]
    features["action"]["names"] = names
    edit_info(root, features=features)


def edit_columns(path, **changes):
    """Replace columns of a parquet file by a function of their values, or drop them with None."""
    table = pq.ParquetFile(path).read()
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for key, change in changes.items():
        values = columns.pop(key).to_pylist() if key in columns else None
        if change is not None:
            columns[key] = pa.array(change(values))
    pq.write_table(pa.table(columns), path)


def set_value(path, key, row, value):
    def change(rows):
        rows[row][0] = value
        return rows

    edit_columns(path, **{key: change})


def writable_copy(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in [target, *filter(lambda path: path.is_dir(), target.rglob("*"))]:
        folder.chmod(0o755)
    return target


def snapshot(root):
    return {p.relative_to(root): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def record_lines(cache):
    return sorted(line for p in cache.glob("*.jsonl") for line in p.read_bytes().splitlines())


def with_tasks(root, tasks, lengths=None, first_seed=0):
    """A v2.1 dataset without cameras. An episode has one task, or a list that shares its rows."""
    lengths = lengths or [20] * len(tasks)
    make_dataset(root, lengths, camera=None)
    listed = [[task] if isinstance(task, str) else task for task in tasks]
    texts = list(dict.fromkeys(text for of_episode in listed for text in of_episode))
    entries = []
    for id, (of_episode, length) in enumerate(zip(listed, lengths, strict=True)):
        rows = rows_of(id, length)
        other = rows_of(id + first_seed, length)
        rows |= {key: other[key] for key in ("action", "observation.state")}
        numbers = np.array([texts.index(text) for text in of_episode])
        rows["task_index"] = numbers[np.arange(length) * len(numbers) // length]
        write_table(data_file(root, id), pa.table(rows))
        entries.append({"episode_index": id, "tasks": of_episode, "length": length})
    write_lines(root / "meta/episodes.jsonl", entries)
    numbered_tasks = [{"task_index": number, "task": text} for number, text in enumerate(texts)]
    write_lines(root / "meta/tasks.jsonl", numbered_tasks)
    return root
