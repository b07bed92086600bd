"""Real bags, and bags from the writers of `rosbags` and `mcap`, with numbered frames and values."""

import json
import pickle
import shlex
import shutil
import sqlite3
import struct
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import av
import numpy as np
import pytest
from google.protobuf import descriptor_pb2
from hypothesis import given, settings
from hypothesis import strategies as st
from mcap.writer import Writer as McapWriter
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

import retime_nb as rt
from retime_nb.demo.bags import START_NS, Sent, arm_messages, write_arm_bags, write_bag
from retime_nb.demo.examples import scratch
from retime_nb.files.errors import DataError
from retime_nb.files.images import encode_image

pytestmark = pytest.mark.filterwarnings("ignore::retime_nb.RetimeWarning")

MS = 10**6
STATE, ACTION, CAMERA = "joint_states.position", "arm.command.data", "front.compressed"
IMAGE, COMPRESSED = "sensor_msgs/msg/Image", "sensor_msgs/msg/CompressedImage"
KINDS = {
    "mcap": ("take.mcap", {"chunk_size": 4000}),
    "mcap in lz4": ("take.mcap", {"compression": "lz4", "chunk_size": 4000}),
    "mcap without chunks": ("take.mcap", {"use_chunking": False}),
    "ros1": ("take.bag", {}),
    "ros1 in bz2": ("take.bag", {"compression": "bz2", "chunk_size": 4000}),
    "ros1 in lz4": ("take.bag", {"compression": "lz4", "chunk_size": 4000}),
    "sqlite3": ("take", {}),
    "sqlite3, each message compressed": ("take", {"compression": "message"}),
    "sqlite3, the file compressed": ("take", {"compression": "file"}),
    "ros2 mcap": ("take", {"storage": "mcap"}),
    "ros2 mcap, the file compressed": ("take", {"storage": "mcap", "compression": "file"}),
}


def at(ms):
    return START_NS + round(ms * MS)


def numbered(number):
    """A frame that shows a number in eight stripes, above a red band."""
    frame = np.zeros((64, 64, 3), np.uint8)
    frame[:32] = 255 * np.unpackbits(np.uint8(number)).repeat(8)[:, None]
    frame[32:] = (200, 40, 20)
    return frame


def numbers_in(frames):
    assert np.abs(frames[:, 48, 32].astype(int) - (200, 40, 20)).max() < 8, "wrong colours"
    return np.packbits(frames[:, 16, 4::8, 1] > 128, axis=1)[:, 0].tolist()


def joints(ms, topic="/joint_states", **positions):
    fields = {"header": {"stamp": at(ms)}, "name": [*positions], "position": [*positions.values()]}
    return Sent(topic, "sensor_msgs/msg/JointState", at(ms), fields)


def take(seconds=2, delay_ms=45):
    """Each value is its log time in ms. Frame n is taken at 50 n ms, and logged after a delay."""
    messages = []
    for ms in range(0, seconds * 1000, 10):
        messages.append(joints(ms, a=ms, b=-ms) if ms % 20 else joints(ms, b=-ms, a=ms))
    for ms in range(203, seconds * 1000, 40):
        type = "std_msgs/msg/Float64MultiArray"
        messages.append(Sent("/arm/command", type, at(ms), {"data": [ms, 1]}))
    for number in range(seconds * 20):
        fields = {"header": {"stamp": at(50 * number)}, "format": "rgb8; jpeg compressed bgr8"}
        fields["data"] = encode_image(numbered(number), 95)
        messages.append(Sent("/front/compressed", COMPRESSED, at(50 * number + delay_ms), fields))
    return sorted(messages, key=lambda message: message.log_ns)


def without(messages, topic, start_ms, stop_ms=10**6):
    return [m for m in messages if m.topic != topic or not at(start_ms) <= m.log_ns < at(stop_ms)]


def row_times(episode):
    offsets = np.rint(np.arange(len(episode)) * (1e9 / episode.dataset.fps)).astype(np.int64)
    return episode.metadata["start_ns"] + offsets


def row_ms(episode):
    return (row_times(episode) - START_NS) / MS


def assert_is_the_take(episode):
    ms = row_ms(episode)
    names = episode.dataset.features[STATE].names
    state = dict(zip(names, episode[STATE].T, strict=True))
    assert np.array_equal(state["a"], np.minimum(ms // 10 * 10, state["a"].max()))
    assert np.array_equal(state["b"], -state["a"]) and ms[-1] - state["a"][-1] < 100
    command = episode[ACTION][:, 0]
    assert np.array_equal(command, np.minimum((ms - 3) // 40 * 40 + 3, command.max()))
    shown = numbers_in(episode[CAMERA])
    assert shown == np.minimum((ms - 45) // 50, shown[-1]).tolist() and 203 <= ms[0] < 303


def findings(dataset, kind):
    return [finding for finding in dataset.findings if finding.kind == kind]


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_has_the_latest_messages(tmp_path, kind):
    name, options = KINDS[kind]
    write_bag(tmp_path / "plain" / name, take(), **options)
    path = (tmp_path / "plain").rename(tmp_path / "a #?%20") / name
    before = files_of(tmp_path)
    for fps, rows in [(None, 37), (7, 13), (50, 90)]:
        dataset = pickle.loads(pickle.dumps(rt.open_dataset(path, fps=fps).reader))
        assert dataset.declared_lengths == {0: rows}
        (episode,) = rt.open_dataset(path, fps=fps)
        assert_is_the_take(episode)
        assert episode.dataset.findings == [] and episode.dataset.fps == (fps or 20)
    assert files_of(tmp_path) == before


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(0, 900), st.permutations("abc"), st.integers(1, 3)), min_size=1),
    st.sampled_from([3, 29.97, 1000]),
)
def test_joints_are_matched_by_name_in_any_order_and_subset(sent, fps):
    sent = {ms: names[:count] for ms, names, count in sent}
    messages = [joints(ms, **{name: ms + ord(name) / 1000 for name in sent[ms]}) for ms in sent]
    path = write_bag(scratch() / "take.mcap", messages)
    (episode,) = rt.open_dataset(path, fps=fps, state_keys=STATE)
    for name, column in zip(episode.dataset.features[STATE].names, episode[STATE].T, strict=True):
        times = [ms for ms in sent if name in sent[ms]]
        expected = [max(ms for ms in times if ms <= row) for row in row_ms(episode)]
        assert column.tolist() == [ms + ord(name) / 1000 for ms in expected]


def test_jitter_neither_repeats_nor_skips_a_frame(tmp_path):
    rng = np.random.default_rng(0)
    frames = [message for message in take(5) if message.type == COMPRESSED]
    shaken = [m._replace(log_ns=m.log_ns + int(rng.integers(-8 * MS, 8 * MS))) for m in frames]
    (episode,) = rt.open_dataset(write_bag(tmp_path / "take.mcap", shaken))
    assert numbers_in(episode[CAMERA]) == list(range(100))


def test_the_choice_of_cameras_and_columns_keeps_the_rows(tmp_path):
    path = write_bag(tmp_path / "take.mcap", take(delay_ms=400))
    chosen = [{}, {"cameras": []}, {"action_keys": "/arm/command.data"}, {"state_keys": STATE}]
    rows = {tuple(row_ms(rt.open_dataset(path, **options).episode(0))) for options in chosen}
    assert len(rows) == 1


def test_a_late_command_is_never_filled_in(tmp_path):
    grip = Sent("/gripper_cmd", "std_msgs/msg/Float32", at(1500), {"data": 0.5})
    path = write_bag(tmp_path / "take.mcap", [*take(), grip])
    dataset = rt.open_dataset(path)
    (unread,) = findings(dataset, "unread")
    assert "gripper_cmd.data" not in dataset.features and "--action-keys" in unread.message

    (episode,) = rt.open_dataset(path, action_keys=[ACTION, "gripper_cmd.data"])
    assert row_ms(episode)[0] == 1520 and (episode.actions[:, 2] == 0.5).all()
    assert [finding.kind for finding in episode.dataset.findings] == ["late_topic"]


def test_a_trajectory_is_followed_until_the_next_replaces_it(tmp_path):
    def plan(ms, names, *points):
        points = [{"positions": goal, "time_from_start": due * MS} for due, goal in points]
        fields = {"joint_names": names, "points": points}
        return Sent("/arm/path", "trajectory_msgs/msg/JointTrajectory", at(ms), fields)

    first = plan(0, ["a", "b"], (300, [1, -1]), (600, [2, -2]), (1200, [3, -3]), (1500, [9, 9]))
    second = plan(1000, ["b", "a"], (500, [-4, 4]), (700, [-5, 5]))
    path = write_bag(
        tmp_path / "take.bag", sorted([*take(), first, second], key=lambda m: m.log_ns)
    )
    key = "arm.path.points.positions"
    (episode,) = rt.open_dataset(path, action_keys=key)
    assert (
        episode.dataset.features[key].names == episode.dataset.features[STATE].names == ("b", "a")
    )
    goals = np.searchsorted([0, 300, 600, 1000, 1500], row_ms(episode), "right")
    assert np.array_equal(episode.actions, np.stack([-goals, goals], axis=1))


@pytest.mark.parametrize("name", ["take.bag", "take.mcap", "take"])
def test_poses_twists_and_custom_messages(tmp_path, name):
    custom = {
        "lab/msg/Hand": "float32[2] force\nbool closed\nint64 ticks\nstring note\nfloat64 nan"
    }
    pose = {"position": {"x": 1, "y": 2, "z": 3}, "orientation": {"w": 1}}
    hand = {"force": [1, 2], "closed": True, "ticks": 2**60 + 1, "nan": np.nan}
    messages = []
    for ms in range(0, 1000, 100):
        messages += [
            Sent("/tool", "geometry_msgs/msg/PoseStamped", at(ms), {"pose": pose}),
            Sent("/teleop", "geometry_msgs/msg/Twist", at(ms), {"angular": {"z": 0.5}}),
            Sent("/hand", "lab/msg/Hand", at(ms), hand),
        ]
    dataset = rt.open_dataset(write_bag(tmp_path / name, messages, custom))
    assert {key: dataset.episode(0)[key][3].tolist() for key in dataset.features} == {
        "hand.force": [1, 2],
        "hand.closed": [True],
        "hand.ticks": [2**60 + 1],
        "teleop.linear": [0, 0, 0],
        "teleop.angular": [0, 0, 0.5],
        "tool.pose.position": [1, 2, 3],
        "tool.pose.orientation": [0, 0, 0, 1],
    }
    assert dataset.features["tool.pose.orientation"].names == tuple("xyzw")
    assert dataset.reader.stated_kinds()["teleop.angular", 2] == "velocity"
    assert dataset.reader.suggested_options() == {
        "fps": 10,
        "action_keys": ("teleop.linear", "teleop.angular"),
        "state_keys": ("tool.pose.position", "tool.pose.orientation"),
    }
    assert list(dataset.reader.left_out()) == ["hand.note"]
    assert [finding.subject for finding in dataset.findings] == ["hand.nan"]


def write_mcap(path, channels):
    """`channels` has each topic's encoding, type, definition, its language and ten messages."""
    with path.open("wb") as file:
        writer = McapWriter(file)
        writer.start()
        for topic, (encoding, type, definition, language, data) in channels.items():
            schema = writer.register_schema(type, language, definition)
            channel = writer.register_channel(topic, encoding, schema)
            for ms in range(0, 1000, 100):
                writer.add_message(channel, at(ms), data, at(ms))
        writer.finish()
    return path


def test_other_encodings_and_what_cannot_be_read(tmp_path):
    files = descriptor_pb2.FileDescriptorSet()
    grip = files.file.add(name="grip.proto", syntax="proto3").message_type.add(name="Grip")
    grip.field.add(name="width", number=1, type="TYPE_DOUBLE")
    grip.field.add(name="forces", number=2, type="TYPE_DOUBLE", label="LABEL_REPEATED")
    idl = b"module lab { module msg { struct Tilt { double angle; }; }; };"
    number = b"\0\1\0\0" + struct.pack("<d", 0.25)
    named = {"joints": [{"name": "a", "position": 1}, {"name": "b", "position": 0.5}]}
    marker = tmp_path / "ran"
    code = f"lab/msg/A:\n  open('{marker}', 'w')\nclass B"
    channels = {
        "/grip": ("protobuf", "Grip", files.SerializeToString(), "protobuf", b"\x11" + number[4:]),
        "/tilt": ("cdr", "lab/msg/Tilt", idl, "ros2idl", number),
        "/arm": ("json", "Arm", b"{}", "jsonschema", json.dumps(named).encode()),
        "/short": ("cdr", "lab/msg/Tilt", idl, "ros2idl", number[:6]),
        "/unknown": ("cdr", "lab/msg/Unknown", b"", "ros2msg", number),
        "/flat": ("flatbuffer", "Flat", b"", "flatbuffer", number),
        "/code": ("cdr", code, b"float64 x", "ros2msg", number),
        "/deep": ("json", "Deep", b"{}", "jsonschema", b"[" * 100_000),
    }
    dataset = rt.open_dataset(write_mcap(tmp_path / "take.mcap", channels))
    assert {key: dataset.episode(0)[key][0].tolist() for key in dataset.features} == {
        "arm.joints.position": [1, 0.5],
        "grip.width": [0],
        "grip.forces": [0.25],
        "tilt.angle": [0.25],
    }
    unread = {finding.subject for finding in findings(dataset, "unread")}
    assert unread == {"short", "unknown", "flat", "code", "deep"} and not marker.exists()


def yuv(frame, order):
    red, green, blue = frame.astype(float).transpose(2, 0, 1)
    luma = 16 + 0.2568 * red + 0.5041 * green + 0.0979 * blue
    u = 128 - 0.1482 * red - 0.291 * green + 0.4392 * blue
    v = 128 + 0.4392 * red - 0.3678 * green - 0.0714 * blue
    u[:, 1::2] = v[:, 1::2]
    return np.stack([luma, u][::order], axis=-1).round().astype(np.uint8)


def mosaic(frame, colours):
    pixels = np.empty((*frame.shape[:2], 1), np.uint8)
    for place, colour in enumerate(colours):
        rows, columns = slice(place // 2, None, 2), slice(place % 2, None, 2)
        pixels[rows, columns, 0] = frame[rows, columns, "rgb".index(colour)]
    return pixels


def raw(encoding, pixels, **more):
    rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), [(0, 0), (0, 8)])
    size = {"height": pixels.shape[0], "width": pixels.shape[1], "step": rows.shape[1]}
    return IMAGE, size | {"encoding": encoding, "data": rows.tobytes(), **more}


def packed(format, data):
    return COMPRESSED, {"format": format, "data": data}


def bag_of_cameras(path, pictures):
    messages = [
        Sent(f"/{key}", type, at(ms), fields)
        for ms in range(0, 500, 100)
        for key, (type, fields) in pictures.items()
    ]
    return rt.open_dataset(write_bag(path, messages))


def test_every_encoding_gives_the_right_colours(tmp_path):
    frame = numbered(77)
    with_alpha = np.dstack([frame, frame[..., :1]])
    pictures = {
        "rgb": raw("rgb8", frame),
        "bgr": raw("bgr8", frame[..., ::-1].copy()),
        "rgba": raw("rgba8", with_alpha),
        "bgra": raw("bgra8", with_alpha[..., [2, 1, 0, 3]].copy()),
        "yuyv": raw("yuv422_yuy2", yuv(frame, 1)),
        "uyvy": raw("yuv422", yuv(frame, -1)),
        "rggb": raw("bayer_rggb8", mosaic(frame, "rggb")),
        "gbrg": raw("bayer_gbrg8", mosaic(frame, "gbrg")),
        "jpeg": packed("jpeg", encode_image(frame, 95)),
        "png": packed("rgb8; png compressed bgr8", encode_image(frame)),
        "exchanged": packed("rgb8; jpeg compressed rgb8", encode_image(frame[..., ::-1], 95)),
    }
    others = {"grey": raw("mono8", frame[..., :1].copy()), "odd": raw("64FC2", frame)}
    dataset = bag_of_cameras(tmp_path / "take.mcap", pictures | others)
    for key in pictures:
        assert numbers_in(dataset.episode(0).frames(key, [1])) == [77], key
    assert np.array_equal(dataset.episode(0)["grey"][0], frame[..., [0, 0, 0]])
    assert [finding.subject for finding in dataset.findings] == ["odd"]


def test_depth_keeps_its_values_and_its_unit(tmp_path):
    millimetres = np.arange(32 * 32, dtype=np.uint16).reshape(32, 32, 1) * 7
    metres = (millimetres / 1000 + 0.5).astype(np.float32)
    inverse = np.rint(10100 / metres - 1009).astype(np.uint16)
    inverse[0, 0] = 0
    header = struct.pack("<iff", 0, 10100, -1009)
    pictures = {
        "mm": raw("16UC1", millimetres),
        "big": raw("16UC1", millimetres.astype(">u2"), is_bigendian=1),
        "m": raw("32FC1", metres),
        "png": packed("16UC1; compressedDepth png", header + encode_image(millimetres)),
        "inverse": packed("32FC1; compressedDepth png", header + encode_image(inverse)),
    }
    dataset = bag_of_cameras(tmp_path / "take.bag", pictures)
    rt.convert(dataset, tmp_path / "copy", "lerobot-v3", keep_keys=True)
    for opened in (dataset, rt.open_dataset(tmp_path / "copy")):
        units = {key: opened.features[key].depth.unit for key in pictures}
        assert units == {"mm": "mm", "big": "mm", "m": "m", "png": "mm", "inverse": "m"}
        frames = {key: opened.episode(0).frames(key, [2])[0] for key in pictures}
        assert all(np.array_equal(frames[key], millimetres) for key in ("mm", "big", "png"))
        assert np.array_equal(frames["m"], metres) and np.isnan(frames["inverse"][0, 0])
        assert np.allclose(frames["inverse"][1:], metres[1:], rtol=1e-3)


def video_packets(encoder, b_frames, count=90, more=""):
    codec = av.CodecContext.create(encoder, "w")
    codec.height, codec.width, codec.pix_fmt = 64, 64, "yuv420p"
    settings = f"keyint=20:scenecut=0:bframes={b_frames}:b-adapt=0{more}"
    codec.options = {"crf": "10", "x264-params": settings}
    if encoder == "libx265":
        codec.options = {"crf": "10", "x265-params": f"{settings}:log-level=none:pools=none"}
    packets = []
    for number in range(count):
        frame = av.VideoFrame.from_ndarray(numbered(number), "rgb24")
        frame.pts = number
        packets += codec.encode(frame)
    return [bytes(packet) for packet in [*packets, *codec.encode(None)]]


@pytest.mark.parametrize(
    ("encoder", "format", "b_frames"),
    [("libx264", "h264", 0), ("libx264", "h264", 2), ("libx265", "h265", 0)],
)
def test_a_video_from_its_first_keyframe_and_across_parts(tmp_path, encoder, format, b_frames):
    messages = [
        Sent("/video", COMPRESSED, at(50 * number), {"format": format, "data": packet})
        for number, packet in enumerate(video_packets(encoder, b_frames))
    ]
    write_bag(tmp_path / "take_0.mcap", messages[5:50])
    write_bag(tmp_path / "take_1.mcap", messages[50:])
    (episode,) = rt.open_dataset(tmp_path)
    assert numbers_in(episode["video"]) == list(range(20, 90))
    wanted = [[69], [3, 35], [35], [36, 0], [19, 20, 21]]
    with ThreadPoolExecutor(2) as threads:
        shown = threads.map(lambda rows: numbers_in(episode.frames("video", rows)), wanted)
    assert list(shown) == [[row + 20 for row in rows] for rows in wanted]


def test_a_frame_that_the_decoder_drops_does_not_shift_the_later_ones(tmp_path):
    packets = video_packets("libx265", 0, count=45)
    packets[10] = packets[10][:6] + b"\0" * 20
    messages = [
        Sent("/video", COMPRESSED, at(50 * number), {"format": "h265", "data": packet})
        for number, packet in enumerate(packets)
    ]
    (episode,) = rt.open_dataset(write_bag(tmp_path / "take.mcap", messages))
    with pytest.raises(DataError, match=r"take\.mcap, video: the video"):
        episode.frames("video", [12])
    assert numbers_in(episode.frames("video", [9, 20, 44])) == [9, 20, 44]


@pytest.mark.parametrize("more", ["", ":cabac=0:8x8dct=0:weightp=0", ":cqm=jvt:slices=2:ref=16"])
@pytest.mark.parametrize("lost", [10, 20])
def test_frames_that_need_a_lost_packet_are_a_gap_and_never_shown(tmp_path, more, lost):
    messages = [
        Sent("/video", COMPRESSED, at(50 * number), {"format": "h264", "data": packet})
        for number, packet in enumerate(video_packets("libx264", 0, count=45, more=more))
        if number != lost
    ]
    dataset = rt.open_dataset(write_bag(tmp_path / "take.mcap", messages))
    keyframe = lost // 20 * 20 + 20
    expected = [lost - 1 if lost <= row < keyframe else row for row in range(45)]
    assert numbers_in(dataset.episode(0)["video"]) == expected
    assert [(finding.kind, finding.frames) for finding in dataset.findings] == [
        ("gap", (lost, keyframe)),
        ("lost_messages", None),
    ]


def test_a_video_whose_parameters_come_once(tmp_path):
    packets = video_packets("libx264", 0, count=45)
    start = packets[0].index(b"\0\0\1\x65")
    packets = [packets[0][:start], *(p[max(p.find(b"\0\0\1\x65"), 0) :] for p in packets)]
    type = "ffmpeg_image_transport_msgs/msg/FFMPEGPacket"
    custom = {type: "int32 width\nint32 height\nstring encoding\nuint64 pts\nuint8[] data"}
    messages = [
        Sent("/video", type, at(50 * number), {"encoding": "libx264", "data": packet})
        for number, packet in enumerate(packets)
    ]
    (episode,) = rt.open_dataset(write_bag(tmp_path / "take.mcap", messages, custom))
    assert numbers_in(episode.frames("video", [44, 25])) == [44, 25]


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "compressed" not in kind])
def test_a_bag_that_was_cut_short_gives_what_is_whole(tmp_path, kind):
    name, options = KINDS[kind]
    if kind == "ros2 mcap":
        name, options = "take/take_0.mcap", {"chunk_size": 4000}
    path = write_bag(tmp_path / name, take(), **options)
    if path.is_dir():
        (path / "metadata.yaml").unlink()
        path = path / "take.db3"
    content = path.read_bytes()
    for share in (0.7, 0.53):
        path.write_bytes(content[: int(share * len(content))])
        (episode,) = rt.open_dataset(tmp_path)
        assert_is_the_take(episode)
        assert 0.3 * share < len(episode) / 37 < share + 0.15
        assert [finding.kind for finding in episode.dataset.findings] == ["cut_short"]


@settings(max_examples=30)
@given(
    st.sampled_from(["mcap", "ros1", "ros1 in lz4", "sqlite3"]), st.floats(0, 0.999), st.booleans()
)
def test_damage_anywhere_is_read_around_or_refused(kind, share, is_cut):
    name, options = KINDS[kind]
    path = write_bag(scratch() / name, take(1), **options)
    path = path / "take.db3" if path.is_dir() else path
    content = path.read_bytes()
    place = int(share * len(content))
    path.write_bytes(content[:place] + (b"" if is_cut else b"\xff" * 40 + content[place + 40 :]))
    try:
        (episode,) = rt.open_dataset(path)
        assert all(len(episode[key]) == len(episode) for key in episode.dataset.features)
    except DataError as error:
        assert str(path) in str(error)


def test_the_journal_of_a_killed_recorder_is_read(tmp_path):
    whole = write_bag(tmp_path / "take", take()) / "take.db3"
    killed = tmp_path / "killed"
    with closing(sqlite3.connect(whole, isolation_level=None)) as database:
        late = database.execute("SELECT * FROM messages WHERE id > 100").fetchall()
        database.execute("DELETE FROM messages WHERE id > 100")
        database.executescript("PRAGMA journal_mode = WAL; BEGIN")
        database.executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", late)
        database.execute("COMMIT")
        shutil.copytree(whole.parent, killed, ignore=shutil.ignore_patterns("*.yaml"))
    before = files_of(killed)
    (episode,) = rt.open_dataset(killed)
    assert_is_the_take(episode)
    assert len(episode) == 37 and files_of(killed) == before


def test_parts_are_joined_and_takes_are_not(tmp_path):
    messages = take()
    borders = list(pairwise(range(0, len(messages) + 28, 28)))
    for number, (start, stop) in enumerate(borders):
        date = f"2025-06-15-12-00-{number:02d}"
        write_bag(tmp_path / f"a/run_{date}_{number}.bag", messages[start:stop])
        part = write_bag(scratch() / "b", messages[start:stop])
        (tmp_path / "b").mkdir(exist_ok=True)
        (part / "b.db3").rename(tmp_path / f"b/b_{number}.db3")
    listed = "".join(f"    - b_{number}.db3\r\n" for number in range(len(borders) + 1))
    text = f"\ufeffrosbag2_bagfile_information:\r\n  relative_file_paths:\r\n{listed}"
    (tmp_path / "b/metadata.yaml").write_bytes(text.encode())
    for number in (9, 10):
        write_bag(tmp_path / f"take_{number}.mcap", messages)
    dataset = rt.open_dataset(tmp_path)
    names = [episode.metadata["file_path"] for episode in dataset]
    assert names == ["a/run_2025-06-15-12-00-00_0.bag", "b", "take_9.mcap", "take_10.mcap"]
    for episode in dataset:
        assert_is_the_take(episode)
        assert len(episode) == 37
    assert [(f.kind, *f.episodes) for f in dataset.findings] == [("joined", 0), ("cut_short", 1)]


def test_gaps_dead_topics_and_clocks_are_findings(tmp_path):
    def off(message):
        if message.topic == "/joint_states":
            message.fields["header"]["stamp"] += 300_000 * MS
        return message

    gripper = [joints(ms + 1, c=1) for ms in range(0, 1000, 20)]
    takes = [
        take(3),
        without(take(3), "/front/compressed", 1000, 1500),
        without(take(3), "/joint_states", 1500),
        without(take(3), "/arm/command", 1000, 2000),
        map(off, take(3)),
        without(take(3, delay_ms=150), "/front/compressed", 3000),
        without(take(3), "/front/compressed", 0),
    ]
    for number, messages in enumerate(takes):
        write_bag(tmp_path / f"takes/{number}.mcap", messages)
    (tmp_path / "takes/7.mcap").touch()
    dataset = rt.open_dataset(tmp_path / "takes")
    assert [(*f.episodes, f.severity, f.kind, f.subject, f.frames) for f in dataset.findings] == [
        (1, "warning", "gap", CAMERA, (17, 27)),
        (2, "warning", "dead_topic", STATE, (26, 57)),
        (3, "note", "gap", ACTION, (16, 36)),
        (4, "warning", "clock", STATE, None),
        (5, "warning", "clock", CAMERA, None),
        (6, "warning", "dead_topic", CAMERA, None),
        (7, "error", "unreadable", "", None),
    ]
    assert numbers_in(dataset.episode(1).frames(CAMERA, [16, 17, 26, 27])) == [19, 19, 19, 30]
    assert np.array_equal(dataset.episode(4)[STATE], dataset.episode(0)[STATE])
    with pytest.raises(DataError, match=r"6\.mcap lacks front\.compressed.*--exclude-episodes 6"):
        dataset.episode(6).frames(CAMERA, [0])

    two_nodes = sorted([*take(3), *gripper], key=lambda message: message.log_ns)
    (dead,) = rt.open_dataset(write_bag(tmp_path / "two.mcap", two_nodes)).findings
    assert dead.kind == "dead_topic" and "/joint_states (c) stops" in dead.message


def test_every_gap_in_the_rows_is_named_and_none_before_them(tmp_path):
    messages = without(take(6), "/arm/command", 0, 2000)
    for start, stop in [(100, 1500), (3000, 3300), (4000, 4500)]:
        messages = without(messages, "/joint_states", start, stop)
    dataset = rt.open_dataset(write_bag(tmp_path / "take.mcap", messages), action_keys=ACTION)
    gaps = findings(dataset, "gap")
    assert [gap.frames for gap in gaps] == [(40, 50), (20, 26)]
    assert "0.51 s, in one of 2 gaps. The rows 40:50 repeat" in gaps[0].message
    (episode,) = dataset
    ages = row_ms(episode) - episode[STATE].max(axis=1)
    assert np.flatnonzero(ages[:-1] >= 10).tolist() == [*range(20, 26), *range(40, 50)]

    edits = tmp_path / "edits.yaml"
    for cuts, left in [("[[40, 50], [20, 25]]", [(20, 26)]), ("[[40, 50], [20, 26]]", [])]:
        edits.write_text(f"episodes: {{0: {{cut: {cuts}}}}}")
        edited = rt.open_dataset(dataset.path, action_keys=ACTION, edits=edits)
        assert [gap.frames for gap in findings(rt.check(edited, vision=False), "gap")] == left


def test_a_controllers_reference_is_a_command_and_no_state(tmp_path):
    point = "trajectory_msgs/JointTrajectoryPoint"
    type = "control_msgs/msg/JointTrajectoryControllerState"
    custom = {type: f"string[] joint_names\n{point} reference\n{point} feedback"}
    fields = {"joint_names": ["a"], "reference": {"positions": [2]}, "feedback": {"positions": [1]}}
    messages = [Sent("/arm/state", type, at(ms), fields) for ms in range(0, 1000, 100)]
    dataset = rt.open_dataset(write_bag(tmp_path / "take.mcap", messages, custom))
    suggested = dataset.reader.suggested_options()
    assert suggested["action_keys"] == ("arm.state.reference.positions",)
    assert suggested["state_keys"] == ("arm.state.feedback.positions",)


def test_a_bag_with_nothing_but_a_camera_is_checked(tmp_path, retime):
    frames = [message for message in take() if message.type == COMPRESSED]
    for message in frames:
        message.fields["header"]["stamp"] = at(0)
    path = write_bag(tmp_path / "take.mcap", frames)
    assert "/front/compressed do not advance" in retime("check", path, "--no-vision").out
    assert retime("stats", path, "-o", tmp_path / "stats.json").status == 0


@pytest.mark.parametrize(
    ("bags", "expected"),
    [
        (["a", "bare", "c.mcap"], {"lab": 3}),
        (["bare_0", "bare_1"], {"lab": 2}),
        (["a/rosbag", "b/rosbag"], {"lab": 2}),
        (["a.bag", "b", "c", "failed/a", "failed/b"], {"lab": 5}),
        (["cubes/a", "cubes/bare", "cups/a.bag", "cups/b.bag"], {"cubes": 2, "cups": 2}),
        (["cubes/a", "cubes/b", "stray.bag"], {"cubes": 2, "stray.bag": 1}),
    ],
)
def test_a_search_finds_each_bag_once_in_the_dataset_of_its_folder(tmp_path, bags, expected):
    for name in bags:
        path = write_bag(tmp_path / "lab" / name, take(1))
        if "bare" in name:
            (path / "metadata.yaml").unlink()
    assert Counter(rt.episodes(tmp_path / "lab")["dataset"].to_pylist()) == expected


def test_a_topic_without_any_message_is_named(tmp_path):
    bag = write_bag(tmp_path / "take", take(1))
    with closing(sqlite3.connect(bag / "take.db3")) as database, database:
        query = "DELETE FROM messages WHERE topic_id = (SELECT id FROM topics WHERE name = ?)"
        database.execute(query, ["/front/compressed"])
    (finding,) = rt.open_dataset(bag).findings
    assert finding.message == "front.compressed is not read: no message was recorded."


def test_a_changed_bag_is_indexed_anew_and_an_unchanged_one_is_not(tmp_path, monkeypatch):
    path = write_bag(tmp_path / "take.mcap", take(1))
    assert len(rt.open_dataset(path).episode(0)) == 17
    write_bag(path, take(2))
    assert len(rt.open_dataset(path).episode(0)) == 37
    monkeypatch.delattr("retime_nb.formats.bag_scanning.open_storage")
    assert len(rt.open_dataset(path, fps=10).episode(0)[STATE]) == 18


def test_a_long_video_is_written_in_pieces_with_the_same_result(tmp_path, monkeypatch):
    path = write_bag(tmp_path / "take.mcap", take())
    rt.convert(path, tmp_path / "whole", "lerobot-v3")
    monkeypatch.setattr("retime_nb.conversion.packets.PACKETS_HELD", 9)
    rt.convert(path, tmp_path / "pieces", "lerobot-v3")
    whole, pieces = (next((tmp_path / name).rglob("*.mp4")) for name in ("whole", "pieces"))
    assert whole.read_bytes() == pieces.read_bytes()
    (copy,) = rt.open_dataset(tmp_path / "pieces")
    assert numbers_in(copy[copy.dataset.cameras[0]]) == list(range(3, 40))


def test_without_the_extra_the_message_says_how_to_install_it(tmp_path, retime, monkeypatch):
    path = write_bag(tmp_path / "take.mcap", take(1))
    monkeypatch.setitem(sys.modules, "rosbags", None)
    done = retime("info", path)
    assert done.status == 1 and "pip install 'retime-nb[bags]'" in done.err


def test_from_the_suggested_options_to_a_clean_copy(tmp_path, retime):
    bags = write_arm_bags(tmp_path / "bags", count=2)
    write_bag(bags / "take_2.mcap", without(arm_messages(2), "/joint_states", 124_000, 125_500))
    flags = shlex.split(retime("info", bags).out.rpartition(": ")[2])
    assert flags[:4] == ["--fps", "10", "--action-keys", "joint_commands.position"]
    flags[1] = "5"
    checked = retime("check", bags, "--no-vision", *flags)
    assert checked.status == 0 and "/joint_states is silent for 1.52 s" in checked.out

    path = tmp_path / "edits.yaml"
    assert retime("curate", bags, "--no-vision", "-o", path, *flags).status == 0
    first = path.read_text()
    assert "Kept from" in retime("curate", bags, "-o", path).out and path.read_text() == first
    assert any("is silent" in flag for flag in rt.open_edits(path)[2].flags)

    done = retime("convert", bags, tmp_path / "copy", "--to", "lerobot-v3", "--edits", path)
    assert done.status == 0 and "Episode 2 (take_2.mcap): /joint_states is silent" in done.err
    assert "--resample" in retime("info", bags, "--edits", path, "--fps", 10).err
    copy, edited = rt.open_dataset(tmp_path / "copy"), rt.open_dataset(bags, edits=path)
    assert copy.fps == 5 and len(copy.episode(1)) < len(edited.episode(1).origin.recorded)
    assert np.array_equal(copy.episode(1).actions, edited.episode(1).actions)
    assert copy.features["observation.state"].names[-1] == "gripper"


@pytest.mark.parametrize(
    ("name", "topic", "fps"),
    [
        ("wx200.bag", "/wx200/joint_states", 10),
        ("ur3/harware_pos2", "/joint_states", 500),
        ("abitobot", "/joint_states", 20),
    ],
)
def test_real_joint_states_are_those_that_rosbags_reads(real, name, topic, fps):
    path = real / "bags" / name
    with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as bag:
        sent = [
            (time, bag.deserialize(data, connection.msgtype))
            for connection, time, data in bag.messages(bag.topics[topic].connections)
        ]
    (episode,) = rt.open_dataset(path)
    key = topic[1:].replace("/", ".") + ".position"
    names = episode.dataset.features[key].names
    taken = np.searchsorted([time for time, _ in sent], row_times(episode), "right") - 1
    messages = [sent[number][1] for number in taken]
    expected = [[one.position[one.name.index(name)] for name in names] for one in messages]
    assert taken.min() >= 0 and np.array_equal(episode[key], expected)
    assert episode.dataset.fps == pytest.approx(fps, rel=0.01)


def test_a_real_arm_with_late_commands_of_a_custom_type(real, tmp_path):
    keys = {"action_keys": "wx200.commands.joint_single.cmd"}
    dataset = rt.open_dataset(real / "bags/wx200.bag", fps=30, **keys)
    assert [finding.kind for finding in dataset.findings if finding.severity != "note"] == [
        "late_topic"
    ]
    assert rt.check(dataset).ok
    described = str(
        rt.curate(
            rt.open_dataset(dataset.path, state_keys="wx200.joint_states.position", **keys)
        ).robot
    )
    assert "position[0:5]: position" in described and "velocity" not in described
    rt.convert(dataset, tmp_path / "copy", "lerobot-v3")
    (copy,) = rt.open_dataset(tmp_path / "copy")
    assert copy.dataset.features["action"].names == ("waist",)
    waist = copy["wx200.joint_states.position"][:, 0]
    assert np.corrcoef(copy.actions[:, 0], waist)[0, 1] > 0.9


def test_real_folders_clocks_and_json_pictures(real):
    ur3 = rt.open_dataset(real / "bags/ur3")
    names = [episode.metadata["file_path"] for episode in ur3]
    assert names == [f"harware_pos{number}" for number in (1, 2, 3, 4)] and not ur3.findings
    assert {finding.kind for finding in rt.open_dataset(real / "bags/abitobot").findings} == {
        "clock"
    }
    (episode,) = rt.open_dataset(real / "bags/json_camera.mcap")
    assert episode["image.compressed"].shape == (10, 360, 520, 3)
