"""What TensorFlow Datasets reads and writes. Arguments: a function of this file, and its own."""

import multiprocessing
import pickle
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets import features as f

CAMERAS = ("exterior_image_1_left", "exterior_image_2_left", "wrist_image_left")
WIDTHS = {"cartesian": 6, "gripper": 1, "joint": 7}


def _flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {
        k: v for name, branch in tree.items() for k, v in _flat(branch, f"{prefix}{name}.").items()
    }


def _episodes(folder, split):
    config = tfds.ReadConfig(interleave_cycle_length=1)  # the files' own order
    return tfds.builder_from_directory(folder).as_dataset(split=split, read_config=config)


def read(folder, split, output, decoding="default"):
    """Each episode's steps and metadata. `accurate` turns off TensorFlow's fast JPEG transform."""
    if decoding == "accurate":
        f.Image.decode_example = lambda self, image: tf.io.decode_jpeg(
            image, dct_method="INTEGER_ACCURATE"
        )
    found = []
    for episode in tfds.as_numpy(_episodes(folder, split)):
        steps = [_flat(step) for step in episode["steps"]]
        columns = {key: [np.asarray(step[key]).tolist() for step in steps] for key in steps[0]}
        about = _flat(episode["episode_metadata"])
        found.append((columns, {key: np.asarray(value).tolist() for key, value in about.items()}))
    Path(output).write_bytes(pickle.dumps(found))


def _write(folder, steps, episodes, shards, texts=(), poses=()):
    texts = ("file_path", "recording_folderpath", *texts)
    about = dict.fromkeys(texts, f.Text()) | dict.fromkeys(
        poses, f.Tensor(shape=(6,), dtype=np.float32)
    )
    features = f.FeaturesDict({"steps": f.Dataset(steps), "episode_metadata": about})
    name = Path(folder).parent.name
    Path(folder).mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), folder, name)
    info = tfds.core.DatasetInfo(builder=identity, features=features)
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=shards)
    writer.initialize_splits(["train"])
    for number, episode in enumerate(episodes):
        about = dict.fromkeys(texts, f"lab/success/{number}") | dict.fromkeys(
            poses, np.ones(6, "f4")
        )
        writer.add_examples({"train": [{"steps": episode, "episode_metadata": about}]})
    writer.close_all()


def write_odd(folder, *left_out):
    """A dataset with every kind of feature that we claim to read."""
    rng = np.random.default_rng(0)
    steps = {
        "action": {
            "arm": f.Tensor(shape=(2, 3), dtype=np.float64, encoding="zlib"),
            "grip": f.Tensor(shape=(1,), dtype=np.int32, encoding="bytes"),
            "rounded": f.Tensor(shape=(2,), dtype=np.float64),
        },
        "png": f.Image(shape=(None, None, 3)),
        "depth": f.Image(shape=(8, 9, 1), dtype=np.uint16),
        "metres": f.Image(shape=(8, 9, 1), dtype=np.float32),
        "raw": f.Tensor(shape=(16, 16, 3), dtype=np.uint8),
        "points": f.Tensor(shape=(None, None), dtype=np.float32, encoding="bytes"),
        "open": f.Tensor(shape=(None, 2), dtype=np.float32, encoding="zlib"),
        "listed": f.Sequence(f.Tensor(shape=(2,), dtype=np.int64), length=3),
        "label": f.ClassLabel(names=["a", "b"]),
        "is_last": np.bool_,
        "language_instruction": f.Text(),
    }

    def step():
        action = {"arm": rng.random((2, 3)), "grip": np.int32([-4]), "rounded": rng.random(2)}
        pixels = {key: rng.integers(0, 255, (16, 16, 3), np.uint8) for key in ("png", "raw")}
        return pixels | {
            "action": action,
            "depth": rng.integers(0, 60000, (8, 9, 1), np.uint16),
            "metres": rng.random((8, 9, 1), np.float32),
            "points": rng.random((4, 3), np.float32),
            "open": rng.random((5, 2), np.float32),
            "listed": np.arange(6).reshape(3, 2),
            "label": "b",
            "is_last": False,
            "language_instruction": "öffne",
        }

    def kept(tree):
        return {key: value for key, value in tree.items() if key not in left_out}

    episodes = ([kept(step()) for _ in range(rows)] for rows in (3, 1, 4))
    _write(folder, kept(steps), episodes, shards=2)


def write_droid(folder, frames, episodes, rows):
    """DROID's features, with pictures from an .npy file of shape (n, 180, 320, 3)."""
    rng, pictures = np.random.default_rng(0), np.load(frames)
    jpegs = [tf.io.encode_jpeg(picture, quality=95).numpy() for picture in pictures]

    def vectors(make, *kinds):
        return {f"{part}_{kind}": make(n) for part, n in WIDTHS.items() for kind in kinds}

    def tensor(width):
        return f.Tensor(shape=(width,), dtype=np.float64)

    def tree(make, images, text, flag, number):
        return {
            "observation": vectors(make, "position") | dict(zip(CAMERAS, images, strict=True)),
            "action_dict": vectors(make, "position", "velocity"),
            "action": make(7),
            **{f"language_instruction{n}": text for n in ("", "_2", "_3")},
            **dict.fromkeys(["is_first", "is_last", "is_terminal"], flag),
            **dict.fromkeys(["reward", "discount"], number),
        }

    def step(at):
        images = [jpegs[(at + 400 * camera) % len(jpegs)] for camera in range(3)]
        return tree(lambda n: rng.uniform(-1, 1, n), images, "pick it up", False, 0.0)

    image = f.Image(shape=(180, 320, 3), encoding_format="jpeg")
    steps = tree(tensor, [image] * 3, f.Text(), np.bool_, np.float32)
    count = int(rows)
    made = ([step(n * count + row) for row in range(count)] for n in range(int(episodes)))
    poses = [f"extrinsics_{name}" for name in ("wrist_cam", "exterior_cam_1", "exterior_cam_2")]
    _write(folder, steps, made, 5, ("building", "collector_id", "date"), poses)


def _convert_share(folder, split, target, ready):
    import numcodecs
    import zarr

    def array(key, first):
        image = first.ndim == 3
        return root.create_dataset(
            f"data/{key}",
            shape=(0, *first.shape),
            chunks=(1 if image else 2_000_000 // first.nbytes, *first.shape),
            dtype=first.dtype,
            compressor=numcodecs.Blosc("lz4", 5, numcodecs.Blosc.NOSHUFFLE),
        )

    def rotation(a, b, c):
        x = [[1, 0, 0], [0, np.cos(a), -np.sin(a)], [0, np.sin(a), np.cos(a)]]
        y = [[np.cos(b), 0, np.sin(b)], [0, 1, 0], [-np.sin(b), 0, np.cos(b)]]
        z = [[np.cos(c), -np.sin(c), 0], [np.sin(c), np.cos(c), 0], [0, 0, 1]]
        return (np.array(x) @ y @ z)[:2].ravel()

    root, arrays, ends = zarr.open_group(target, "w"), {}, []
    episodes = _episodes(folder, split)
    ready.wait()
    for episode in episodes:
        steps = []
        for step in episode["steps"]:
            seen, action = step["observation"], step["action_dict"]
            row = {f"obs.{camera}": seen[camera].numpy() for camera in CAMERAS}
            for key in ("cartesian_position", "gripper_position"):
                row[f"obs.{key}"] = seen[key].numpy().astype("f4")
            move, grip = action["cartesian_velocity"].numpy(), action["gripper_position"].numpy()
            row["action"] = np.concatenate([move[:3], rotation(*move[3:]), grip]).astype("f4")
            steps.append(row)
        for key, first in steps[0].items():
            arrays[key] = arrays[key] if key in arrays else array(key, first)
            arrays[key].append(np.stack([row[key] for row in steps]))
        ends.append(len(arrays["action"]))
    root["meta/episode_ends"] = np.array(ends)
    ready.wait()


def step_loop(folder, target, workers, episodes="train"):
    """The plain way to zarr: each worker loops over its share's steps, into a buffer of its own.

    Prints the seconds from when all workers have started until all are done.
    """
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(int(workers) + 1, timeout=900)
    for number, split in enumerate(tfds.even_splits(episodes, int(workers))):
        arguments = folder, split, f"{target}/{number}.zarr", ready
        context.Process(target=_convert_share, args=arguments).start()
    ready.wait()
    start = time.perf_counter()
    ready.wait()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
