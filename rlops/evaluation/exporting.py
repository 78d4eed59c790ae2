"""The export command's work: a run's policies as files that need no rlops."""

import re
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlops.envs.spaces import space_to_json
from rlops.evaluation.onnx_model import Pipeline, to_onnx
from rlops.evaluation.options import FORMATS, ExportOptions, given
from rlops.evaluation.output import Output, confirmed_run_id, params_of, tracked
from rlops.evaluation.subject import Subject, env_name
from rlops.models.policy_set import PolicySet, read_policy_set
from rlops.runs.folder import write_json

FORMAT_VERSION = 1


def export(options: ExportOptions, overrides: Sequence[str], subject: Subject, output: Output) -> None:
    config, step = subject.config, subject.checkpoint.env_steps
    policy_set = read_policy_set(subject.checkpoint.path, config)
    title = f"{config.algo.name} at step {step:,} on {env_name(config)}"
    name = given(overrides, "run.name") or f"export {title}"
    tags = {"rlops.kind": "export", "rlops.training_run": subject.run_id or subject.run}
    print(f"Exporting {title}.", flush=True)
    with tracked(output, subject.tracking, name, params_of(options, overrides), tags) as tracker:
        policies = write_policies(policy_set, output.scratch, options.formats or FORMATS)
        run_id = confirmed_run_id(tracker)
        source = {"training_run_id": subject.run_id, "checkpoint_step": step, "mlflow_run_id": run_id}
        write_json(
            output.scratch / "export.json", {"format_version": FORMAT_VERSION, **source, "policies": policies}
        )
        _print(policies)
    if options.register:
        from rlops.tracking.models import register

        for policy, entry in policies.items():
            model = (
                f"{options.register}-{Path(entry['folder']).name}" if len(policies) > 1 else options.register
            )
            version = register(tracker.uri, tracker.run_id, entry["files"]["mlflow"], model)
            print(f"  Model:    models:/{model}/{version}" + (f" ({policy})" if len(policies) > 1 else ""))


def write_policies(policy_set: PolicySet, root: Path, formats: Collection[str]) -> dict[str, dict[str, Any]]:
    """Returns each policy's entry in export.json."""
    entries = {}
    for name, folder in _folders(list(policy_set.policies)).items():
        pipeline = Pipeline(policy_set.policies[name])
        description = _describe(policy_set, name, pipeline)
        files = {kind: folder / file for kind, file in FORMATS.items() if kind in formats}
        (root / folder).mkdir(parents=True, exist_ok=True)
        if "onnx" in files or "mlflow" in files:
            model = to_onnx(name, pipeline, description)
            if "onnx" in files:
                (root / files["onnx"]).write_bytes(model.SerializeToString())
            if "mlflow" in files:
                from rlops.tracking.models import save_onnx_model

                save_onnx_model(model, root / files["mlflow"], description)
        if "rllib" in files:
            pipeline.module.save_to_path(str((root / files["rllib"]).absolute()))
        places = {
            "folder": folder.as_posix(),
            "files": {kind: path.as_posix() for kind, path in files.items()},
        }
        entries[name] = places | description
    return entries


def _folders(policies: Sequence[str]) -> dict[str, Path]:
    """A policy is often named after its agent, and an env may call that anything."""
    if len(policies) == 1:
        return {policies[0]: Path()}
    words = [re.sub(r"[^A-Za-z0-9_-]", "_", name)[:80] or "_" for name in policies]
    if len({word.lower() for word in words}) < len(words):
        words = [f"{index}-{word}" for index, word in enumerate(words)]
    return {name: Path("policies", word) for name, word in zip(policies, words, strict=True)}


def _describe(policy_set: PolicySet, name: str, pipeline: Pipeline) -> dict[str, Any]:
    saved = policy_set.policies[name]
    agent, moments, state = saved.spec.agent, saved.moments, pipeline.initial_state
    inputs, outputs = pipeline.ports()
    return {
        "format_version": FORMAT_VERSION,
        "algo": saved.spec.algo,
        "agents": [each for each, policy in policy_set.assignment.items() if policy == name],
        "inputs": [asdict(port) for port in inputs],
        "outputs": [asdict(port) for port in outputs],
        "tasks": list(policy_set.tasks) if agent.task_inputs else None,
        "initial_state": None if state is None else state.tolist(),
        "observation_space": space_to_json(agent.observation.space),
        "action_space": space_to_json(agent.action.space),
        "normalization": moments and {"mean": moments.mean.tolist(), "variance": moments.variance.tolist()},
    }


def _print(policies: dict[str, dict[str, Any]]) -> None:
    for name, entry in policies.items():
        print(f"\n{name}: {', '.join(entry['files'].values())}")
        for side in ("inputs", "outputs") if set(entry["files"]) != {"rllib"} else ():
            ports = (
                f"{each['name']} {each['dtype']}{['N', *each['shape']]}".replace("'N'", "N")
                for each in entry[side]
            )
            print(f"  {side + ':':<10}{', '.join(ports)}")
        if "rllib" in entry["files"] and entry["normalization"]:
            print("  The RLlib module is the bare network. Normalise its observations as export.json says.")
