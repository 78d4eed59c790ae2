"""A policy as one ONNX graph: raw observations in, greedy env-ready actions out."""

import copy
import json
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn

from rlops.errors import Failure
from rlops.models.network import make_policy
from rlops.models.policy_set import SavedPolicy

# Not 1, which the exporter would take for a fixed size.
_TRACED_BATCH = 3
_CHECKED_BATCHES = (1, 16)


@dataclass(frozen=True)
class Port:
    """An input or output of the graph. `shape` is without the batch axis."""

    name: str
    dtype: str
    shape: tuple[int, ...]


class Pipeline(nn.Module):
    """The steps of `Policy.decide`, between the env's own codecs."""

    def __init__(self, saved: SavedPolicy) -> None:
        super().__init__()
        self._agent = saved.spec.agent
        self._masked = saved.masked or self._agent.observation.has_mask
        self._policy = make_policy(saved)
        self._action_type = torch.from_numpy(np.empty(0, self._agent.action.space.dtype)).dtype
        self.initial_state = self._policy.network.initial_state
        self.module = self._policy.network.module  # type: ignore[attr-defined]

    def examples(self, count: int) -> dict[str, Tensor]:
        """A seeded batch for each input, in the order that `forward` takes them."""
        agent, random = self._agent, np.random.default_rng(count)
        inputs: dict[str, Any] = {}
        for leaf in agent.observation.leaves:
            space = copy.deepcopy(leaf.space)
            space.seed(count)
            values = np.stack([space.sample() for _ in range(count)])
            name = ".".join(["observation", *map(str, leaf.path)])
            # Some envs give the largest float as a bound.
            inputs[name] = values.clip(-10, 10) if values.dtype.kind == "f" else values
        if self._masked:
            inputs["action_mask"] = random.random((count, sum(agent.action.choices))) < 0.7
        if agent.task_inputs:
            inputs["task"] = random.integers(agent.task_inputs, size=count)
        if self.initial_state is not None:
            inputs["state"] = random.uniform(-1, 1, (count, len(self.initial_state))).astype(np.float32)
        return {name: torch.from_numpy(values) for name, values in inputs.items()}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        agent, rest = self._agent, iter(inputs)
        obs = agent.observation.join([next(rest) for _ in agent.observation.leaves], inputs[0].shape[0])
        mask = next(rest) if self._masked else None
        if agent.task_inputs:
            obs = torch.cat([obs, agent.task_columns(next(rest))], dim=1)
        decision = self._policy.decide(obs, mask, next(rest, None), None)
        action = agent.action.decode(decision.actions).to(self._action_type)
        return (action,) if decision.state is None else (action, decision.state)

    def ports(self) -> tuple[list[Port], list[Port]]:
        inputs = self.examples(1)
        outputs = dict(zip(("action", "next_state"), self(*inputs.values()), strict=False))
        return _ports(inputs), _ports(outputs)


def _ports(batches: Mapping[str, Tensor]) -> list[Port]:
    return [Port(name, each.numpy().dtype.name, tuple(each.shape[1:])) for name, each in batches.items()]


def to_onnx(name: str, pipeline: Pipeline, description: Mapping[str, Any]) -> onnx.ModelProto:
    """`description` goes into the model's metadata, as JSON under the key `rlops`."""
    inputs, batch = pipeline.examples(_TRACED_BATCH), torch.export.Dim("batch")
    try:
        with _quiet_exporter():
            program = torch.onnx.export(
                pipeline.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[port.name for port in pipeline.ports()[1]],
                dynamic_shapes={"inputs": tuple({0: batch} for _ in inputs)},
                dynamo=True,
                verbose=False,
            )
        assert program
        model = program.model_proto
        _check(model, pipeline)
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n\n")[0]
        raise Failure(
            f"The policy {name} does not export to ONNX: {reason}\n"
            "formats=[rllib] and rlops.load_policy work without ONNX."
        ) from None
    # The exporter notes the source lines, with this machine's paths, of every node.
    for node in model.graph.node:
        node.ClearField("metadata_props")
    onnx.helper.set_model_props(model, {"rlops": json.dumps(description)})
    return model


def _check(model: onnx.ModelProto, pipeline: Pipeline) -> None:
    """A trace keeps one path through a user's module, so it is tried on inputs that it has not seen."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    for count in _CHECKED_BATCHES:
        inputs = pipeline.examples(count)
        found = session.run(None, {name: values.numpy() for name, values in inputs.items()})
        for theirs, ours in zip(found, pipeline(*inputs.values()), strict=True):
            expected = ours.numpy()
            tolerance = 1e-3 * max(1, np.abs(expected).max()) if expected.dtype.kind == "f" else 0
            if theirs.shape != expected.shape or not np.allclose(theirs, expected, rtol=0, atol=tolerance):
                raise ValueError("onnxruntime and torch disagree on the same inputs.")


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
