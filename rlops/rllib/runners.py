"""A job's sampling workers as the algorithm sees them, and the one that lives in the driver.

RLlib's EnvRunnerGroup is not used: it starts Ray even for one local worker, takes a hung worker for a
healthy one, and returns a short batch when one fails.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from rlops.actors.strategies import Services
from rlops.config.schema import Config
from rlops.envs.contract import AgentSpec
from rlops.errors import Failure, user_traceback
from rlops.plan.model import Plan
from rlops.rllib.lineup import Lineup
from rlops.rllib.runner import Fragment, Order, Runner, WorkerFault
from rlops.rllib.watchdog import Hung, MainThreadWatch, Patience, RestartBudget

_CLOSE_S = 10


class Runners(ABC):
    restarts = 0

    @abstractmethod
    def describe(self) -> tuple[list[AgentSpec], bool]:
        """Builds the envs. Returns their agents, and whether they are multi-agent envs."""

    @abstractmethod
    def equip(self, lineup: Lineup) -> None: ...

    @abstractmethod
    def request(self, order: Order) -> None:
        """Ask for one iteration's steps."""

    @abstractmethod
    def collect(self) -> list[Fragment]:
        """All of the steps that were asked for, whichever workers fail on the way."""

    @abstractmethod
    def close(self) -> None: ...


class LocalRunner(Runners):
    def __init__(
        self,
        config: Config,
        plan: Plan,
        launch: int,
        services: Services,
        pulse: Callable[[], None],
        abandon: Callable[[str], None],
    ) -> None:
        self._runner = Runner(config, plan, 0, (launch, 0), services)
        self._runner.on_beat = self._pulse = pulse
        self._steps = plan.fragment_lengths[0]
        self._patience = Patience.of(config, plan)
        self._budget = RestartBudget(config.watchdog, "The worker")
        self._watch = MainThreadWatch(
            self._runner.heartbeat,
            lambda where: abandon(f"The env cannot be interrupted: {self._patience.hang(where)}"),
        )

    def describe(self) -> tuple[list[AgentSpec], bool]:
        try:
            return self._watch.run(self._runner.describe, self._patience.build_s, self._pulse)
        except Hung as hung:
            raise Failure(f"The worker could not start: {self._patience.hang(str(hung))}") from None

    def equip(self, lineup: Lineup) -> None:
        self._runner.equip(lineup)

    def request(self, order: Order) -> None:
        self._order = order

    def collect(self) -> list[Fragment]:
        sample = partial(self._runner.sample, self._order, self._steps)
        while True:
            try:
                fragment = self._watch.run(sample, self._patience.step_s, self._pulse)
                self._budget.recovered()
                return [fragment]
            except WorkerFault as fault:
                self._budget.spend(str(fault), raised=True)
            except SystemExit as request:
                self._budget.spend(f"its env called sys.exit:\n{user_traceback(request)}", raised=True)
                self._discard_env()
            except Hung as hung:
                self._budget.spend(self._patience.hang(str(hung)))
                self._discard_env()
            self.restarts += 1

    def close(self) -> None:
        self._discard_env()
        self._watch.close()

    def _discard_env(self) -> None:
        with suppress(Hung):
            self._watch.run(self._runner.discard_env, _CLOSE_S)
