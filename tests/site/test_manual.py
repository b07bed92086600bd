"""The README and the recipes, run as printed. `make interop` also runs their training."""

import re
import shutil
from pathlib import Path

import pytest
from printed import ARM_BAG_SETTINGS, blocks, follow, run
from robots import aloha_files

import retime_nb as rt
from retime_nb.demo.bags import write_arm_bags
from retime_nb.demo.dataset import write_raw_dataset
from retime_nb.demo.other_formats import example_droid

MAKEFILE = (Path(__file__).parents[2] / "Makefile").read_text()


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return write_raw_dataset(tmp_path_factory.mktemp("raw") / "cubes")


def shortened(copy, source):
    return 0 < sum(map(len, rt.open_dataset(copy))) < sum(map(len, rt.open_dataset(source)))


def test_the_readme(raw, tmp_path, monkeypatch):
    shutil.copytree(raw, tmp_path / "data/cubes")
    lines = "".join(blocks("index").values()).splitlines()
    run("\n".join(line for line in lines if line.startswith("retime ")), tmp_path)
    assert shortened(tmp_path / "clean", raw) and (tmp_path / "report.html").exists()
    targets = [line.split()[1] for line in lines if line.startswith("make ")]
    assert targets and all(f"\n{target}:" in MAKEFILE for target in targets)

    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("index", "python").values()), names := {})
    assert names["batch"]["action"].shape == (16, 3, 7)


def test_the_recipes_install_what_is_tested():
    (wanted,) = re.findall(r"lerobot\[.*\](==[\d.]+)", blocks("guides/so101")["Install"])
    assert f"training]{wanted}'" in MAKEFILE


def test_so101_and_starvla_up_to_training(raw, tmp_path):
    follow("so101", tmp_path, DATA=raw, POLICY="", STEPS=1)
    path = tmp_path / "edits.yaml"
    assert len(rt.open_edits(path, raw).flagged) == 2
    path.unlink()
    unused = dict.fromkeys(["OWN_ROBOT", "OTHER", "OTHER_ROBOT", "CONFIG", "LAUNCH", "STEPS"])
    follow("cotraining", tmp_path, ROOT=raw.parent, OWN=raw.name, **unused)
    assert len(rt.open_edits(path, raw).flagged) == 2


def test_aloha_up_to_training(tmp_path):
    files = aloha_files(tmp_path / "files")
    follow("aloha", tmp_path, DATA=files, POLICY="", STEPS=1)
    assert rt.open_dataset(tmp_path / "cube").cameras == ["observation.images.cam_high"]
    assert shortened(tmp_path / "cube", files)
    assert rt.open_dataset(tmp_path / "cube").episode(0)["observation.state"].shape[1] == 14


def test_frameskip_up_to_training(demo, tmp_path):
    settings = {"BATCH": 2, "STEPS": 2, "WARMUP": 1, "SHARDS": "--shard-count 2"}
    follow("frameskip", tmp_path, DATA=demo, POLICY="", **settings)
    cache = rt.open_cache(tmp_path / "cache")
    assert 0 < len(cache) <= 4
    assert len(list(cache.path.glob("shard_*.ipynb"))) == 2 and (tmp_path / "update.png").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path)
        baseline, draws = (
            rt.DrawPlan.from_config(f"{run}.yaml").draws([2, 3])
            for run in ("baseline", "frameskip")
        )
    for id, base_frame, frame in zip(baseline.episode, baseline.frame, draws.frame, strict=True):
        kept = cache[demo.name, id].keep_indices
        assert frame == min(kept[kept >= base_frame], default=kept[-1])


def test_bags_up_to_training(tmp_path):
    bags = write_arm_bags(tmp_path / "bags", count=2)
    follow("bags", tmp_path, DATA=bags, POLICY="", STEPS=1, **ARM_BAG_SETTINGS)
    copy = rt.open_dataset(tmp_path / "cubes")
    assert copy.cameras == ["observation.images.front.compressed"] and shortened(copy.path, bags)
    assert copy.features["observation.state"].shape == copy.features["action"].shape == (7,)


def test_droid_up_to_training(tmp_path):
    follow("droid", tmp_path, DROID=example_droid(), OPENPI="", SLURM="", HF_LEROBOT_HOME="home")
    copy = rt.open_dataset(tmp_path / "home/lab/droid")
    assert len(copy) == 4 and copy.episode(0).actions.shape[1] == 8
    assert (tmp_path / "keep_ranges.json").exists() and (tmp_path / "report.html").exists()
