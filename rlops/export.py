"""Write a saved policy as files that need no rlops: python -m rlops.export run=RUN [KEY=VALUE ...]

  run=RUN                       a run folder or an MLflow run id
  checkpoint=last               or best, or an env step
  out=DIR                       by default a new folder in runs/exports
  formats=[onnx,mlflow,rllib]   ONNX and the MLflow model map raw observations to env-ready actions
  register=NAME                 also add the MLflow model to the model registry

It also takes policy.target, tracking.* and run.name. See docs/evaluation.md.
"""

from rlops.backends.local import QUIET_RAY
from rlops.cli.process import run_command
from rlops.errors import ConfigError
from rlops.evaluation.options import FORMATS, ExportOptions, parse_options, wants_help
from rlops.evaluation.output import claim_output
from rlops.evaluation.process import prepare_process
from rlops.evaluation.subject import POLICY_SECTIONS, open_subject


def main(args: list[str]) -> int:
    if wants_help(args):
        print(__doc__)
        return 0
    options, overrides = parse_options(ExportOptions, args)
    if options.register and "mlflow" not in (options.formats or FORMATS):
        raise ConfigError(f"register={options.register} needs the MLflow model. Add mlflow to formats.")
    if set(options.register or "") & set("/:"):
        raise ConfigError(
            f"register={options.register}: MLflow takes no / or : in a model's name. Choose another."
        )
    prepare_process(QUIET_RAY)
    subject = open_subject(options.run, options.checkpoint, overrides, POLICY_SECTIONS)
    with claim_output(options.out, "exports", ["policies", *FORMATS.values()], subject) as output:
        # Only now: torch and RLlib take seconds to import.
        from rlops.evaluation.exporting import export

        export(options, overrides, subject, output)
    return 0


if __name__ == "__main__":
    run_command(main)
