"""Ways in which a LeRobot dataset's metadata is wrong, and its rows can still be read."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from builders import (
    CAMERA,
    EPISODE_TABLE,
    PACKED_DATA,
    data_file,
    edit_columns,
    edit_info,
    rows_of,
    write_lines,
    write_table,
)
from hypothesis import strategies as st


def as_saved_on_windows(root):
    for path in (root / "meta").glob("*.json*"):
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n \r\n"))


def rename_column(root):
    for id in range(3):
        table = pq.read_table(data_file(root, id))
        pq.write_table(
            table.rename_columns(["actions", *table.column_names[1:]]), data_file(root, id)
        )


def drop_columns(root):
    for id in range(3):
        dropped = dict.fromkeys(["timestamp", "frame_index", "episode_index", "task_index"])
        edit_columns(data_file(root, id), **dropped)


def move_to_another_file(root):
    table = pq.read_table(root / PACKED_DATA)
    write_table(root / PACKED_DATA, table.slice(0, 20))
    write_table(root / "data/chunk-000/file-001.parquet", table.slice(20))


def interleave(root):
    table = pq.read_table(root / PACKED_DATA)
    write_table(root / PACKED_DATA, table.sort_by("frame_index"), row_group_size=7)


def declare(root, **features):
    info = json.loads((root / "meta/info.json").read_text())
    edit_info(root, features=info["features"] | features)


SURVIVABLE = {
    "v2.1": {
        "saved on windows": as_saved_on_windows,
        "wrong totals": lambda r: edit_info(r, total_episodes=99, splits={"train": "0:1"}),
        "wrong version": lambda r: edit_info(r, codebase_version="V3.0"),
        "no version": lambda r: edit_info(r, codebase_version=None),
        "numbers as text": lambda r: edit_info(r, fps="10", chunks_size="1000"),
        "no rate": lambda r: edit_info(r, fps=None),
        "wrong chunk size": lambda r: edit_info(r, chunks_size=1),
        "zero chunk size": lambda r: edit_info(r, chunks_size=0),
        "no templates": lambda r: edit_info(r, data_path=None, video_path=None),
        "other placeholders": lambda r: edit_info(
            r,
            data_path="./data/chunk-{chunk_index:03d}/episode_{ep_idx}.parquet",
            video_path="videos\\chunk-{chunk:03d}\\{camera_name}\\episode_{episode_id:06d}.mp4",
        ),
        "wrong shape": lambda r: declare(r, action={"dtype": "int8", "shape": 3, "names": 5}),
        "camera declared as images": lambda r: declare(r, **{CAMERA: {"dtype": "Image"}}),
        "column named otherwise": rename_column,
        "standard columns missing": drop_columns,
        "wrong episode_index": lambda r: edit_columns(data_file(r, 1), episode_index=np.zeros_like),
        "wrong lengths, unsorted": lambda r: write_lines(
            r / "meta/episodes.jsonl",
            [{"episode_index": id, "length": 5} for id in ("2", 0, 1.0, 0)],
        ),
        "no episode table": lambda r: (r / "meta/episodes.jsonl").unlink(),
        "no task table": lambda r: (r / "meta/tasks.jsonl").unlink(),
        "stray file": lambda r: write_table(data_file(r, 7), pa.table(rows_of(7, 5))),
        "broken modality": lambda r: (r / "meta/modality.json").write_text('{"action": [1]}'),
    },
    "v3.0": {
        "wrong offsets": lambda r: edit_columns(
            r / EPISODE_TABLE, dataset_from_index=np.zeros_like
        ),
        "no episode_index": lambda r: edit_columns(r / PACKED_DATA, episode_index=None),
        "rows in another file": move_to_another_file,
        "interleaved rows": interleave,
        "numbers as floats": lambda r: edit_columns(
            r / EPISODE_TABLE, **{"data/file_index": np.float64}
        ),
        "stray broken file": lambda r: (r / "data/chunk-000/file-001.parquet").write_text("PAR1"),
    },
}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3)
    ),
    max_leaves=6,
)


INFO_KEYS = ["codebase_version", "fps", "features", "chunks_size", "splits", "total_episodes"]
