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
    schedule.observe(episodes_of([([each], 1, task, 0) for each in returns], task=task))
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


def test_a_curriculum_waits_for_the_slot_with_the_long_episode():
    schedule = schedule_of("curriculum", threshold=-20, window=2)
    schedule.observe(episodes_of([([-1], 1, 0, 0)] * 50, slots=2, in_flight=50))
    schedule.observe(episodes_of([([-60], 60, 0, 1)], slots=2))
    assert schedule.request(0).tasks == (0,)
    schedule.observe(episodes_of([([-30], 30, 0, 1)], slots=2))
    assert schedule.request(0).tasks == (1,)


def test_a_curriculum_counts_only_the_agents_that_learn():
    config = TasksConfig(name="curriculum", pool={"a": {}, "b": {}}, observe=False, threshold=1, window=1)
    for learning, level in (([0], 0), ([1], 1)):
        schedule = TaskSchedule(config, learning)
        schedule.observe(episodes_of([([-1, 1], 1, 0, 0)]))
        assert schedule.request(0).tasks == (level,)


def test_a_resumed_curriculum_keeps_its_level_and_passes_it_on_new_episodes_alone():
    schedule, resumed = (schedule_of("curriculum", threshold=1, window=3) for _ in range(2))
    assert (play(schedule, 0, 1, 1, 1), play(schedule, 1, 1, 1)) == (1, 1)
    resumed.restore(json.loads(json.dumps(schedule.state())))
    assert (play(resumed, 1, 1, 1), play(resumed, 1, 1)) == (1, 2)
