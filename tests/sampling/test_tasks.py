import json
from itertools import chain, cycle, islice, repeat

from hypothesis import given, settings
from hypothesis import strategies as st

from rlops.config.schema import TasksConfig
from rlops.sampling.tasks import TaskRequest, TaskSchedule
from tests.training.episodes import episodes_of

NAMES = ("a", "b", "c")


def schedule_of(name, **keys):
    return TaskSchedule(TasksConfig(name=name, pool={each: {} for each in NAMES}, observe=False, **keys))


def play(schedule, task, *returns):
    schedule.observe(episodes_of([([each], 1, task) for each in returns]))
    return schedule.request(0).tasks[0]


def test_schedules_that_choose_per_episode_offer_every_task():
    assert schedule_of("none").request(0) is None
    assert schedule_of("round_robin").request(10**9) == TaskRequest((0, 1, 2))
    assert schedule_of("weighted", weights={"c": 3, "a": 0}).request(0) == TaskRequest((0, 1, 2), (0, 1, 3))


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(1, 6), min_size=3, max_size=3), st.booleans(), st.booleans())
def test_phases_follow_the_steps_written_out_one_by_one(lengths, again, truncate):
    steps = dict(zip(NAMES, lengths, strict=True))
    schedule = schedule_of("phases", steps=steps, repeat=again, truncate=truncate)
    once = [task for task, length in enumerate(lengths) for _ in range(length)]
    expected = islice(cycle(once) if again else chain(once, repeat(2)), 60)
    assert [schedule.request(step) for step in range(60)] == [
        TaskRequest((each,), None, truncate) for each in expected
    ]


def test_the_last_phase_needs_no_length_and_one_number_serves_for_all():
    for steps in (5, {"a": 5, "b": 5}):
        schedule = schedule_of("phases", steps=steps, repeat=False)
        assert [schedule.request(step).tasks[0] for step in (4, 5, 9, 10, 10**12)] == [0, 1, 1, 2, 2]


def test_a_curriculum_moves_on_a_full_window_of_its_own_task():
    schedule = schedule_of("curriculum", threshold={"a": 10, "b": 20}, window=3)
    assert play(schedule, 0, 0, 100) == 0
    assert play(schedule, 0, -71) == 0
    assert play(schedule, 0, 1) == 1
    # Episodes that were in flight on the task before say nothing of this one.
    assert play(schedule, 0, 99, 99, 99) == 1
    assert play(schedule, 1, 20, 20) == 1
    assert play(schedule, 1, 20) == 2
    assert play(schedule, 2, 99, 99, 99) == 2


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=20), st.integers(0, 20))
def test_a_curriculum_restored_at_any_moment_goes_on_as_if_it_never_stopped(returns, moment):
    steady, resumed = (schedule_of("curriculum", threshold=1, window=3) for _ in range(2))
    task = 0
    for index, each in enumerate(returns):
        if index == moment:
            saved, resumed = json.dumps(resumed.state()), schedule_of("curriculum", threshold=1, window=3)
            resumed.restore(json.loads(saved))
        task, after_resume = play(steady, task, each), play(resumed, task, each)
        assert task == after_resume
