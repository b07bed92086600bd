"""`balance_tasks` gives each task its share, and a draw stays a pure function."""

import json
from collections import Counter

import numpy as np
import pytest
from builders import with_tasks
from hypothesis import given
from hypothesis import strategies as st

import retime_nb as rt
from retime_nb.files.randomness import hashed, permuted_each
from retime_nb.sampling.states import OtherDrawsError, restore_state, save_state
from retime_nb.sampling.stream import interleave_tasks
from retime_nb.trainers.launching import Launch

KITCHEN = ["pour", "pour", "Pour.", "pour", "open", "stack"]
LENGTHS = [40, 30, 20, 50, 12, 25]
LAB = ["weigh", "pour"]


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    folder = tmp_path_factory.mktemp("balance")
    kitchen = with_tasks(folder / "kitchen", KITCHEN, LENGTHS)
    return kitchen, with_tasks(folder / "lab", LAB, [10, 60], first_seed=10)


def balanced(datasets, **more):
    return rt.DrawPlan.from_config({"datasets": datasets, "balance_tasks": True} | more)


def task_shares(plan, count=24_000):
    draws = plan.draws(np.arange(count))
    pairs = zip(draws.dataset, draws.episode, strict=True)
    tasks = Counter([KITCHEN, LAB][dataset][id].lower().rstrip(".") for dataset, id in pairs)
    return {task: drawn / count for task, drawn in tasks.items()}


@given(st.lists(st.integers(1, 9), min_size=1, max_size=12))
def test_tasks_take_turns_by_their_weights(weights):
    tasks, turns = interleave_tasks(np.arange(2 * sum(weights)), np.cumsum([0, *weights]))
    for task, weight in enumerate(weights):
        assert turns[tasks == task].tolist() == list(range(2 * weight))


@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.integers(0, 2**32))
def test_each_size_gets_a_permutation(sizes, seed):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    positions = np.concatenate([np.arange(size) for size in sizes])
    values = permuted_each(positions, np.repeat(sizes, sizes), hashed(seed, groups))
    for group, size in enumerate(sizes):
        assert sorted(values[groups == group]) == list(range(size))


@pytest.mark.parametrize(
    "more", [{}, {"replacement": True}, {"replacement": True, "balance_trajectory_weights": False}]
)
def test_tasks_are_even_across_datasets_and_draws_are_pure(roots, more):
    plan = balanced(list(roots), **more)
    even = dict.fromkeys(["pour", "open", "stack", "weigh"], 0.25)
    assert task_shares(plan) == pytest.approx(even, abs=0.01)
    numbers = np.array([10**15, 3, 77, 4096, 2**61])
    together = plan.draws(numbers)
    for place, number in enumerate(numbers):
        alone = balanced(list(roots), **more).draws([number])
        assert (alone.episode, alone.frame) == (together.episode[place], together.frame[place])


def test_a_task_draws_each_of_its_frames_once_per_pass(roots):
    draws = balanced([roots[0]]).draws(np.arange(3 * 140))
    pouring = draws.episode < 4
    frames = list(zip(draws.episode[pouring], draws.frame[pouring], strict=True))
    assert sorted(frames) == [(id, row) for id in range(4) for row in range(LENGTHS[id])]


def test_weights_still_count(roots):
    kitchen, lab = ({"path": root, "exclude_episodes": [1]} for root in roots)
    doubled = task_shares(balanced([kitchen, lab | {"weight": 2}]))
    assert doubled == pytest.approx(
        {"pour": 0.2, "open": 0.2, "stack": 0.2, "weigh": 0.4}, abs=1e-3
    )
    halves = task_shares(balanced([kitchen, lab], balance_dataset_weights=False))
    sixths = dict.fromkeys(["pour", "open", "stack"], 1 / 6)
    assert halves == pytest.approx(sixths | {"weigh": 0.5}, abs=1e-3)
    unused = task_shares(balanced([kitchen, {"path": roots[1], "weight": 0}]))
    assert unused == pytest.approx(dict.fromkeys(sixths, 1 / 3), abs=1e-3)


def test_edited_tasks_count_and_held_out_episodes_are_not_drawn(roots, tmp_path):
    edits = tmp_path / "edits.yaml"
    edits.write_text("episodes: {4: {task: stack}}")
    plan = balanced([{"path": roots[0], "edits": edits}], validation_fraction=0.2)
    assert task_shares(plan)["pour"] == 0.5
    assert set(plan.draws(range(2000)).episode).isdisjoint(plan.validation_episodes["kitchen"])


def test_a_state_knows_whether_tasks_were_balanced(roots):
    plan, plain = balanced([roots[0]]), balanced([roots[0]], balance_tasks=False)
    assert restore_state(balanced([roots[0]]), json.loads(json.dumps(save_state(plan, 7)))) == 7
    for saved, present in ((plan, plain), (plain, plan)):
        with pytest.raises(OtherDrawsError, match="balance_tasks"):
            restore_state(present, save_state(saved, 7))


def test_a_launcher_keeps_it(roots):
    config = Launch("a trainer", {"balance_tasks": True}).adopted({"seed": 1}, datasets=[roots[0]])
    assert task_shares(rt.DrawPlan(config))["open"] == pytest.approx(1 / 3)


def test_the_statistics_of_a_run_weigh_datasets_as_its_draws_do(roots, tmp_path, retime):
    config = tmp_path / "run.json"
    datasets = [{"path": str(root), "exclude_episodes": [1]} for root in roots]
    config.write_text(json.dumps({"datasets": datasets, "balance_tasks": True}))
    printed = retime("stats", "--config", config, "--json", "--pool-anyway").out
    (stats,) = json.loads(printed).values()
    means = [
        np.vstack([episode.actions for episode in rt.open_dataset(**entry)]).mean(axis=0)
        for entry in datasets
    ]
    assert stats["action"]["mean"] == pytest.approx(0.75 * means[0] + 0.25 * means[1], abs=1e-6)
