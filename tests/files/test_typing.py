"""What people type is read as they meant it, or refused with the cause."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from builders import make_dataset
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.files.yaml_files import Dumper, read_yaml
from retime_nb.sampling.config import load_config, write_config


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("typing") / "arm", (4,) * 14, camera=None)


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty working folder, with a home folder beside it."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "work"


def config_of(folder, arm, entry="", rest=""):
    (path := folder / "run.yaml").write_text(f"datasets:\n- path: {arm}\n  {entry}\n{rest}")
    return path


def chosen(config):
    return rt.DrawPlan.from_config(config).datasets.opened[0].episode_ids


@pytest.mark.parametrize("rest", ["", "seed: ${max_steps}\nmax_steps: 3"])
@pytest.mark.parametrize(
    ("entry", "ids"),
    [
        ("episodes: [000012, 08, 3]", [3, 8, 12]),
        ("episodes: 010", [10]),
        ("episodes: 010-012", [10, 11, 12]),
        ("episodes: 1,2", [1, 2]),
        ("episodes: 10 \N{EN DASH} 11", [10, 11]),
        ("episodes: '[1, 2]'", [1, 2]),
        ("exclude_episodes: [000012]", [*range(12), 13]),
        ("exclude_episodes: None", [*range(14)]),
        ("<<: {episodes: [1], weight: 2}\n  episodes: [5]", [5]),
    ],
)
def test_episodes_in_a_config(tmp_path, arm, entry, ids, rest):
    assert chosen(config_of(tmp_path, arm, entry, rest)) == ids


@pytest.mark.parametrize("typed", ["0:10", "[0:10]", "1.10", "[[1, 3]]", "[1: 3]", "1 2", "[1, ~]"])
def test_episodes_that_could_mean_two_things(tmp_path, arm, typed):
    with pytest.raises(rt.UsageError, match="with commas"):
        chosen(config_of(tmp_path, arm, f"episodes: {typed}"))


@pytest.mark.parametrize("name", ["007", "1.10", "1e3", "no", "1_000", "12:30", "2025-01-31"])
def test_a_name_stays_as_typed(tmp_path, arm, name):
    run = load_config(config_of(tmp_path, arm, f"name: {name}", f"output_dir: {name}"))
    assert run.datasets[0].name == Path(run.output_dir).name == name
    write_config(tmp_path / "again.yaml", run)
    assert load_config(tmp_path / "again.yaml").model_dump() == run.model_dump()


def test_numbers_and_switches(tmp_path, arm):
    rest = "seed: 010\nmax_steps: 1e5\nwarmup_steps: 5_000\ntolerance_s: .50\npad: no\n"
    run = load_config(config_of(tmp_path, arm, rest=rest + "image_size: 064\noutput_dir: None"))
    numbers = [run.seed, run.max_steps, run.warmup_steps, run.tolerance_s, *run.image_size]
    assert list(map(str, numbers)) == ["10", "100000", "5000", "0.5", "64", "64"]
    assert run.pad is False and run.output_dir is None


def test_a_path_that_python_dumped(tmp_path, arm):
    (tmp_path / "run.yaml").write_text(yaml.dump({"datasets": [arm]}))
    assert Path(load_config(tmp_path / "run.yaml").datasets[0].path) == arm


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(900))


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        ("output_dir: none", "none is no path"),
        ("output_dir: ''", "Expected a path"),
        ("pack_path: /scratch/$USER/pack", r"has \$USER"),
        ("output_dir: ~nobody-of-this-name/x", "not expanded"),
        ("max_steps: 1:30", "max_steps"),
        ("normalize: !include other.yaml", "!include"),
        ("normalize:\n\taction: quantile", "Line 5 is indented with a tab"),
        ("seed:\N{NO-BREAK SPACE}1\npad: no", "Line 4 has a no-break space"),
        (LAUGHS, "aliases stand for"),
        (CHAIN, "nested"),
        ("normalize:\n" + "- " * 100_000, "nested more than 20"),
        ("normalize: &itself [*itself]", "nested"),
        ("output_dir: *scratch", "Quote text that starts with"),
        ("normalize: {action: quantile, action: min_max}", "action is given twice under normalize"),
        ("normalize: {[a]: quantile}", "cannot be a key"),
        ("normalize: !!map quantile", "!!map"),
        ("seed: !!python/object/apply:os.getpid []", "is not read"),
        ("---\nseed: 1", "several documents"),
        ("normalize: " + "[" * 100_000, "nest"),
    ],
    ids=lambda value: value[:25],
)
def test_refused_configs(tmp_path, arm, rest, words):
    with pytest.raises(rt.UsageError, match=words):
        load_config(config_of(tmp_path, arm, rest=rest))


values = st.none() | st.booleans() | st.integers() | st.text("01e.:_-+xNone~<' ", max_size=5)


@given(st.recursive(values, lambda item: st.lists(item) | st.dictionaries(st.text("0N~a"), item)))
def test_what_is_written_is_read_back(value):
    assert read_yaml(yaml.dump(value, Dumper=Dumper)) == value


def test_without_the_c_loader():
    code = (
        "import yaml; del yaml.CBaseLoader\n"
        "from retime_nb.files.yaml_files import read_yaml\n"
        "assert read_yaml('a: &a [010, \"010\"]\\nb: *a') == {'a': [10, '010'], 'b': [10, '010']}\n"
        "read_yaml('- ' * 100_000)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ValueError: it is nested more than 20" in done.stderr


def test_none_in_an_edit_list(tmp_path, arm):
    (tmp_path / "e.yaml").write_text("episodes: {000012: {task: None}, 1: {task: 'None'}}")
    edited = rt.open_dataset(arm, edits=tmp_path / "e.yaml")
    assert [edited.episode(id).task for id in (12, 1)] == ["count", "None"]


WRITERS = [
    "plan run.yaml --steps 1 --output=OUT",
    "stats ARM --output=OUT",
    "stats ARM --work-dir=OUT",
    "score ARM --method idle --output-dir=OUT",
    "curate ARM --output=OUT",
    "convert ARM OUT --to zarr",
]


@pytest.mark.parametrize("command", WRITERS)
def test_paths_in_flags(here, arm, retime, command):
    def run(output):
        return retime(*(w.replace("OUT", output).replace("ARM", str(arm)) for w in command.split()))

    config_of(here, arm)
    assert run("~/x").status == 0 and (here.parent / "home/x").exists()
    for output, words in [
        ("None", "no path"),
        ("", "Expected a path"),
        ("$SCRATCH/x", "not expanded"),
        (os.fsdecode(b"caf\xe9"), r"caf\xe9 is not UTF-8"),
    ]:
        done = run(output)
        assert done.status == 2 and words in done.err
    assert [path.name for path in here.iterdir()] == ["run.yaml"]


@pytest.mark.parametrize("command", ["info", "check", "stats", "curate", "score -o c"])
def test_a_dataset_whose_folder_is_not_utf8(here, arm, retime, command):
    (here / (name := os.fsdecode(b"caf\xe9"))).symlink_to(arm)
    done = retime(*command.split(), name)
    assert done.status == 2 and r"caf\xe9 is not UTF-8" in done.err


def test_episodes_in_flags(arm, retime):
    assert json.loads(retime("info", arm, "--episodes", "[1, 012]", "--json").out)["episodes"] == 2
    for typed, words in [("", "names no episode"), ("1:5", "both its ends")]:
        done = retime("info", arm, "--episodes", typed)
        assert done.status == 2 and words in done.err


def test_several_renames_in_one_flag(here, arm, retime):
    flags = ["--rename", "action=a,observation.state=s", "--concat", "b=action[0:2],action[6:7]"]
    assert retime("convert", arm, "out", "--to", "zarr", *flags).status == 0
    shapes = {key: feature.shape for key, feature in rt.open_dataset("out").features.items()}
    assert [shapes[key] for key in "asb"] == [(7,), (7,), (3,)]
