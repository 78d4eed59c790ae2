"""The opponents of self-play: who they are, how often each is met, their ratings, and their files."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlops import migrations
from rlops.config.schema import Config
from rlops.config.sides import Sides, find_sides, side_name
from rlops.config.targets import is_scripted
from rlops.games.players import Player, player_names
from rlops.games.ratings import RatingFit
from rlops.models.policy_set import (
    PolicySet,
    load_tensors,
    policy_set_from_data,
    policy_set_to_data,
    save_tensors,
)
from rlops.runs.folder import write_json
from rlops.sampling.seats import DRAW, LOSS, OUTCOMES
from rlops.sampling.self_play import Games, Matchmaking

SUPPORTED_RATING = "elo_low"
"""The curve that is the score under self-play."""
_DESCRIPTION, _TENSORS = "pool.json", "pool.pt"
_FIRST_SELF = 0
# Ratings are fitted to this many of the newest pairings, so that a long run's fit stays quick.
_MOST_PAIRINGS = 2000
# An opponent that always loses is still met now and then, in case the learner has forgotten how to beat it.
_LEAST_WEIGHT = 0.01


@dataclass
class Member:
    """A past self, which has `env_steps`, or one of `self_play.opponents`, which has a `name`."""

    player: Player
    env_steps: int | None = None
    name: str | None = None
    source: str | None = None
    """As `self_play.opponents` gives it."""
    record: np.ndarray = field(default_factory=lambda: np.zeros((2, 3)))
    """The learner's wins, draws and losses against it, by the learner's side. Each new self halves it."""


class OpponentPool:
    """The members by id. The learner has an id too, and its games count for the self that it becomes."""

    def __init__(self, config: Config, policies: PolicySet) -> None:
        self._config = config
        self.sides: Sides = find_sides(
            config, list(policies.assignment), f"self_play={config.self_play.name}"
        )
        self.members = {_FIRST_SELF: Member(policies, env_steps=0)}
        self.ratings = {_FIRST_SELF: 0.0}
        self._expected = dict(self.ratings)
        """Each rating before its player's first game, or as it was when the player left the pool."""
        self._margins: dict[int, float] = {}
        """Of those that have left the pool: how uncertain their ratings then were."""
        self._results: dict[tuple[int, int], list[int]] = {}
        self._anchor = _FIRST_SELF
        """The player whose rating is 0."""
        self._next_id = _FIRST_SELF + 1
        self._learner = self._new_id(0)

    @property
    def elo(self) -> float:
        return self.ratings[self._learner]

    @property
    def supported_elo(self) -> float:
        """The lowest rating that the learner's games leave plausible."""
        return self.elo - self._fit().margin(self._learner, self._margins)

    @property
    def selves(self) -> list[int]:
        """Oldest first."""
        return [each for each, member in self.members.items() if member.name is None]

    @property
    def players(self) -> dict[int, Player]:
        return {each: member.player for each, member in self.members.items()}

    def set_opponents(self, open_player: Callable[[str, str], Player]) -> None:
        """Makes the other members those of `self_play.opponents`. A run that it has is not opened again."""
        given = self._config.self_play.opponents or []
        wanted = dict(zip(player_names(given), given, strict=True))
        for each, member in list(self.members.items()):
            source = wanted.get(member.name or "", "")
            # A function's file may have moved.
            is_same = source == member.source or (is_scripted(source) and is_scripted(member.source or ""))
            if member.name and not is_same:
                self._drop(each)
        known = {member.name: member for member in self.members.values()}
        for index, (name, source) in enumerate(wanted.items()):
            key = f"self_play.opponents.{index}"
            if name not in known:
                self.members[self._new_id(0)] = Member(open_player(source, key), name=name, source=source)
            elif is_scripted(source):
                known[name].player = open_player(source, key)

    def matchmaking(self) -> Matchmaking:
        """An opponent weighs as the square of the points that the learner drops against it."""
        records = np.stack([member.record for member in self.members.values()], axis=1)
        dropped = (records[..., LOSS] + records[..., DRAW] / 2 + 0.5) / (records.sum(axis=-1) + 1)
        weights = dropped**2 + _LEAST_WEIGHT
        chances = weights / weights.sum(axis=1, keepdims=True)
        return Matchmaking(self.sides, tuple(self.members), chances, self._config.self_play.in_play or 0)

    def add_games(self, games: Games) -> None:
        for (opponent, side, outcome), count in sorted(games.items()):
            if opponent in self.members:
                self.members[opponent].record[side, outcome] += count
            if opponent in self.ratings:
                pair = (opponent, self._learner) if side else (self._learner, opponent)
                self._results.setdefault(pair, [0, 0, 0])[LOSS - outcome if side else outcome] += count
        if games:
            self.ratings = self._fit().ratings

    def forget_games(self) -> None:
        """For a changed env. Ratings start again from the oldest self in the pool."""
        self._results, self._margins = {}, {}
        self.ratings = dict.fromkeys([*self.members, self._learner], 0.0)
        self._expected, self._anchor = dict(self.ratings), self.selves[0]
        for member in self.members.values():
            member.record[:] = 0

    def is_self_due(self, env_steps: int) -> bool:
        every = self._config.self_play.every_steps or 1
        return env_steps // every > (self.members[self.selves[-1]].env_steps or 0) // every

    def add_self(self, policies: PolicySet, env_steps: int) -> None:
        for member in self.members.values():
            member.record /= 2
        self.members[self._learner] = Member(policies, env_steps)
        self._learner = self._new_id(self.elo)
        while len(self.selves) > (self._config.self_play.size or 1):
            self._drop(self._least_distinct())
        rated = {*self.members, self._learner}
        useful = [(pair, each) for pair, each in self._results.items() if rated.intersection(pair)]
        self._results = dict(useful[-_MOST_PAIRINGS:])
        rated.update(*self._results)
        self.ratings = {each: value for each, value in self.ratings.items() if each in rated}
        self._expected = {each: self._expected[each] for each in self.ratings}
        self._margins = {each: margin for each, margin in self._margins.items() if each in rated}

    def curves_by_opponent(self) -> dict[str, float]:
        """`self_1` is the newest self. Both sides weigh the same, so a seat's advantage cancels."""
        names = {each: f"self_{age}" for age, each in enumerate(reversed(self.selves), 1)}
        curves = {}
        for each, member in self.members.items():
            if member.name:
                curves[f"self_play/elo/{member.name}"] = self.ratings[each]
            if played := [record / record.sum() for record in member.record if record.any()]:
                shares, name = np.mean(played, axis=0), member.name or names[each]
                curves |= {f"self_play/{kind}/{name}": shares[index] for kind, index in OUTCOMES.items()}
        return curves

    def describe(self, policies: PolicySet) -> str:
        first, second = ({policies.assignment[agent] for agent in side} for side in self.sides)
        who = "one policy takes either seat" if first == second else "each side has its own policy"
        others = "".join(f", {member.name}" for member in self.members.values() if member.name)
        size = self._config.self_play.size or 1
        selves = "its newest saved self" if size == 1 else f"up to {size} past selves"
        return f"Self-play, {' against '.join(map(side_name, self.sides))}: {who}. It meets {selves}{others}."

    def write(self, folder: Path) -> None:
        members, tensors = [], {}
        for each, member in self.members.items():
            entry = {
                "id": each,
                "name": member.name,
                "source": member.source,
                "env_steps": member.env_steps,
                "elo": self.ratings[each],
            }
            members.append(entry | {"record": member.record.tolist()})
            if isinstance(member.player, PolicySet):
                members[-1]["policies"], tensors[each] = policy_set_to_data(
                    member.player, None if member.name else self._config
                )
        description = {
            "format_version": migrations.POOL_VERSION,
            "learner": self._learner,
            "next_id": self._next_id,
            "members": members,
            "ratings": [[each, value, self._expected[each]] for each, value in self.ratings.items()],
            "anchor": self._anchor,
            "margins": list(self._margins.items()),
            "results": [[*pair, *counts] for pair, counts in self._results.items()],
        }
        write_json(folder / _DESCRIPTION, description)
        save_tensors(tensors, folder / _TENSORS)

    def read(self, folder: Path) -> None:
        """Call `set_opponents` next, which gives the scripted members their functions."""
        file = folder / _DESCRIPTION
        saved = migrations.pool(json.loads(file.read_bytes()), file)
        tensors = load_tensors(folder / _TENSORS)
        self._learner, self._next_id = saved["learner"], saved["next_id"]
        self.ratings = {each: value for each, value, _ in saved["ratings"]}
        self._expected = {each: value for each, _, value in saved["ratings"]}
        self._results = {(first, second): counts for first, second, *counts in saved["results"]}
        self._anchor, self._margins = saved["anchor"], dict(saved["margins"])
        self.members = {}
        for entry in saved["members"]:
            player: Any = None
            if "policies" in entry:
                config = None if entry["name"] else self._config
                player = policy_set_from_data(entry["policies"], tensors[entry["id"]], config)
            self.members[entry["id"]] = Member(
                player, entry["env_steps"], entry["name"], entry["source"], np.array(entry["record"])
            )

    def _new_id(self, expected: float) -> int:
        new, self._next_id = self._next_id, self._next_id + 1
        self.ratings[new] = self._expected[new] = expected
        return new

    def _fit(self) -> RatingFit:
        fixed = self.ratings.keys() - {*self.members, self._learner} | {self._anchor}
        return RatingFit(self._results, self._expected, fixed)

    def _drop(self, member: int) -> None:
        if member != self._anchor:
            self._margins[member] = self._fit().margin(member, self._margins)
        del self.members[member]
        self._expected[member] = self.ratings[member]

    def _least_distinct(self) -> int:
        """The self whose neighbours are closest in time. Older ones may lie further apart."""
        selves = self.selves
        if len(selves) < 3:
            return selves[0]
        steps = np.array([self.members[each].env_steps for each in selves], float)
        return selves[1 + int(((steps[2:] - steps[:-2]) / np.sqrt(steps[-1] - steps[1:-1])).argmin())]
