"""Decides what to time next. It runs no user code itself, so it can fork a clean process for each trial."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from rlops.config.schema import Config
from rlops.errors import ConfigError, Failure
from rlops.plan.model import Capacity, Plan, is_one_machine
from rlops.plan.traits import iteration_steps, shares_model, shortest_fragment
from rlops.runs.output import SecretMasker, safe_output
from rlops.runtime.autotune.candidates import Candidate
from rlops.runtime.autotune.estimates import Costs, Row, Timing
from rlops.runtime.autotune.trials import Sample, time_learning, time_sampling
from rlops.runtime.pool import ProcessFault, encode_call, encode_result

_LONGEST_TRIAL_S = 0.6
# Once separate envs take this long for a step, more of them only add their own cost.
_SLOW_STEP_S = 0.03
_RIVAL_TRIALS, _CLOSE_RIVAL, _OTHER_STRATEGY = 4, 0.9, 0.6
_MISHAPS = (ProcessFault, Failure, ConfigError)


def serve_search(
    config: Config,
    capacity: Capacity,
    candidates: Sequence[Candidate],
    log: Path,
    deadline: float,
    line: Connection,
) -> None:
    """Sends all rows after each measurement, and then None."""

    def search() -> None:
        with suppress(TimeoutError), safe_output(SecretMasker(config)):
            for rows in _Search(config, capacity, candidates, log.parent, deadline).run():
                line.send_bytes(encode_result(rows))

    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    line.send_bytes(encode_call(search, culprit="the search"))


class _Search:
    def __init__(
        self, config: Config, capacity: Capacity, candidates: Sequence[Candidate], logs: Path, deadline: float
    ) -> None:
        self._config, self._capacity, self._candidates = config, capacity, list(candidates)
        self._logs, self._deadline = logs, deadline
        self._trial_s = min(_LONGEST_TRIAL_S, config.parallel.budget_s / 30)
        self._plainest = min(candidates, key=lambda each: each.complexity)
        self._by_slots: dict[int, Timing] = {}
        self._trials: dict[tuple[int, ...], Timing] = {}
        self._learning: float | None = None

    def run(self) -> Iterator[list[Row]]:
        first, *more = self._slot_counts()
        sample = self._time_one_process(first)
        yield self._rows()
        with suppress(*_MISHAPS):
            for slots in more:
                timing = sample.timing
                if (timing.env > _SLOW_STEP_S and not timing.batched) or not self._affords(4 * timing.wall):
                    break
                sample = self._time_one_process(slots)
                yield self._rows()
        self._time_learner(sample)
        yield self._rows()
        rivals = _RIVAL_TRIALS
        while row := self._most_promising(rivals > 0):
            rivals -= 1
            self._try(row.candidate)
            yield self._rows()

    def _slot_counts(self) -> list[int]:
        """Few slots first, in case the env is slow. One that may be batched gets the count it was given."""
        env, given = self._config.env, self._config.parallel.envs_per_worker
        if given and (env.name != "single" or "num_envs" in env.kwargs):
            return [given]
        most = max(each.plan.envs_per_worker for each in self._candidates)
        return sorted({min(most, 2 * 4**power) for power in range(most.bit_length())})

    def _time_one_process(self, slots: int) -> Sample:
        plan = self._plainest.plan
        length = max(shortest_fragment(self._config), iteration_steps(self._config)[1] // slots)
        alone = replace(
            plan,
            strategy="vector",
            workers=1,
            envs_per_worker=slots,
            env_processes=0,
            fragment_lengths=(length,),
            worker_threads=plan.model_threads if shares_model(self._config) else plan.worker_threads,
        )
        sample = self._time(self._plainest.config, alone)
        self._by_slots[slots] = sample.timing
        return sample

    def _time(self, config: Config, plan: Plan) -> Sample:
        sample = time_sampling(_for_trial(config), _on_this_node(plan), self._trial_s, self._deadline)
        if not shares_model(config):
            self._trials[_sampling_key(plan)] = sample.timing
        return sample

    def _time_learner(self, sample: Sample) -> None:
        config, plan = _for_trial(self._plainest.config), _on_this_node(self._plainest.plan)
        try:
            deadline = time.monotonic() + self._left() / 3
            self._learning = time_learning(config, plan, sample, self._logs, deadline)
        except (*_MISHAPS, TimeoutError) as error:
            print(f"The learner was not timed: {error!r}", file=sys.stderr)

    def _try(self, candidate: Candidate) -> None:
        try:
            self._time(candidate.config, candidate.plan)
        except _MISHAPS as error:
            print(f"Left out {candidate.overrides}: {error}", file=sys.stderr)
            key = _sampling_key(candidate.plan)
            self._candidates = [each for each in self._candidates if _sampling_key(each.plan) != key]

    def _rows(self) -> list[Row]:
        costs = Costs(self._by_slots, self._learning, self._capacity)
        allowed = [each for each in self._candidates if costs.allows(each)] or [self._plainest]
        return costs.rows([(each, self._trials.get(_sampling_key(each.plan))) for each in allowed])

    def _most_promising(self, with_rivals: bool) -> Row | None:
        """One that would win untried, else a close rival or the best of a strategy that has had no trial."""
        rows = sorted(self._rows(), key=lambda row: -row.speed)
        best = max((row.speed for row in rows if row.tried), default=0)
        seen = {row.candidate.plan.strategy for row in rows if row.tried}
        for row in rows:
            is_rival = with_rivals and row.speed > _CLOSE_RIVAL * best
            is_new = row.candidate.plan.strategy not in seen and row.speed > _OTHER_STRATEGY * best
            if not row.tried and (row.trusted_speed > best or is_rival or is_new) and self._can_try(row):
                return row
        return None

    def _can_try(self, row: Row) -> bool:
        """Plain processes on this node can stand in for Ray workers, but not for actors or other nodes."""
        config, plan = row.candidate.config, row.candidate.plan
        cores = plan.workers * (plan.env_processes * config.parallel.cpus_per_env_process or 1)
        fits = is_one_machine(config, self._capacity) or any(
            cores <= node.cpus for node in self._capacity.nodes[:1]
        )
        is_plain = plan.strategy != "remote_envs" and not shares_model(config)
        return fits and is_plain and self._affords(row.sampling / max(plan.fragment_lengths))

    def _affords(self, step_s: float) -> bool:
        return self._trial_s + 3 * shortest_fragment(self._config) * step_s < self._left()

    def _left(self) -> float:
        return self._deadline - time.monotonic()


def _sampling_key(plan: Plan) -> tuple[int, ...]:
    return (
        plan.workers,
        plan.envs_per_worker,
        plan.env_processes,
        plan.worker_threads,
        plan.strategy == "remote_envs",
    )


def _for_trial(config: Config) -> Config:
    """Without what reaches beyond the trial: the user's callbacks, earlier runs and evaluation."""
    rllib = {key: each for key, each in config.algo.rllib.items() if not key.startswith(("on_", "callbacks"))}
    return replace(
        config,
        algo=replace(config.algo, rllib=rllib),
        policies={name: replace(each, load=None, load_policy=None) for name, each in config.policies.items()},
        evaluation=replace(config.evaluation, every_steps=None),
    )


def _on_this_node(plan: Plan) -> Plan:
    """A cluster's head often has no GPU, and then times everything on its CPU."""
    here = plan if torch.cuda.device_count() else replace(plan, learner_gpu=0, policy_gpu=0, env_gpu=0)
    return replace(here, overlap=False)
