"""What a person finds of a run in MLflow's UI, and in its folder."""

import io
import re
import struct

import pytest
from PIL import Image
from tensorboardX.proto.event_pb2 import Event

from rlops.config.loading import load_config
from rlops.config.naming import run_name
from rlops.runs.points import read_points
from rlops.tracking.layout import DESCRIPTION_TAG, with_description
from tests.backends.tools import tool
from tests.commands import TINY, Command, result_of, train
from tests.tracking.browser import SCREEN, chart, opened
from tests.tracking.server import MlflowServer
from tests.tracking.stores import client_for, history

FILMED = ("evaluation.every_steps=512", "evaluation.episodes=1", "evaluation.video=true")
SHORT = (*TINY, "stop.env_steps=1024", "env.max_episode_steps=12", "run.log_every_s=0")


def tensorboard_curve(folder, name):
    """Each record is a length, a checksum, the event and another checksum."""
    (file,) = (folder / "tensorboard").iterdir()
    stream, points = io.BytesIO(file.read_bytes()), []
    while head := stream.read(12):
        event = Event.FromString(stream.read(struct.unpack_from("<Q", head)[0] + 4)[:-4])
        points += [(event.step, each.simple_value) for each in event.summary.value if each.tag == name]
    return points


@pytest.mark.cluster
def test_the_printed_link_opens_on_the_return_and_the_film_is_shown_by_step(tmp_path):
    tool("chromium")
    with MlflowServer(tmp_path / "server") as server:
        command = train(tmp_path, *SHORT, *FILMED, f"tracking.uri={server.uri}")
        with opened(re.search(r"MLflow: +(\S+)", command.stdout)[1]) as page:
            for title in ("0 main/return", "0 main/steps per episode"):
                box = chart(page, title).bounding_box()
                assert box["y"] > 0 and box["y"] + box["height"] < SCREEN["height"]
            page.get_by_placeholder("Search metric charts").fill("evaluation/episode")
            for step in (512, 1024):
                with page.expect_response(re.compile(rf"step(%2B|\+){step}")) as film:
                    page.get_by_role("spinbutton").fill(str(step))
                    page.get_by_role("spinbutton").blur()
                assert film.value.ok
                shown = page.locator("img[src^='blob:']").first.element_handle()
                page.wait_for_function("image => image.naturalWidth > 0", arg=shown)


def test_a_resumed_run_has_one_description_one_picture_and_the_same_curves_everywhere(tmp_path):
    uri = train(tmp_path, *SHORT, *FILMED, "tracking.tensorboard=true").uri
    client, run_id, folder = client_for(uri), result_of(tmp_path)["mlflow_run_id"], tmp_path / "run"
    first = client.get_run(run_id).data.tags[DESCRIPTION_TAG]
    client.set_tag(run_id, DESCRIPTION_TAG, f"My notes.\n\n{first}")
    output = Command("launch", tmp_path, f"resume={folder}", "stop.env_steps=1536").wait().stdout

    notes, _, fence, ran, *lines, _ = client.get_run(run_id).data.tags[DESCRIPTION_TAG].splitlines()
    assert (notes, fence) == ("My notes.", "```rlops") and ran.startswith("algo=ppo on cartpole")
    assert [line.split()[0] for line in lines] == ["Finished", "Bottleneck:", "Evaluate:", "Continue:"]
    assert "1,536 steps" in lines[0] and all(line in output for line in lines)

    returns = [(step, each["return_mean"]) for step, each in read_points(folder / "metrics.jsonl").items()]
    assert len(returns) == 6
    assert history(uri, run_id, "return_mean") == history(uri, run_id, "0 main/return") == returns
    assert tensorboard_curve(folder, "return_mean") == [(step, pytest.approx(y)) for step, y in returns]
    assert len(client.list_artifacts(run_id, "tensorboard")) == 1

    assert Image.open(client.download_artifacts(run_id, "curves.png", str(tmp_path))).width > 1000
    films = sorted(folder.glob("images/*compressed.webp"), key=lambda path: int(path.name.split("+")[2]))
    assert [int(path.name.split("+")[2]) for path in films] == [512, 1024, 1536]
    assert Image.open(films[0]).n_frames > 5


def test_an_env_that_cannot_be_filmed_is_refused_before_training(tmp_path):
    command = train(tmp_path, "env=task_switching", *TINY, *FILMED, "evaluation.episodes=2", code=2)
    assert "gave no image" in command.stderr and "Traceback" not in command.stderr
    assert not (tmp_path / "run").exists()


def test_text_in_a_description_stays_text():
    hostile = "a\n```\n[link](x) \\1"
    once = with_description("", hostile)
    assert once == f"````rlops\n{hostile}\n````"
    assert with_description(f"before\n{once}\nafter", "b") == "before\n```rlops\nb\n```\nafter"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ("experiment=connect_four_ppo", "connect_four-ppo"),
        ("env.id=Acrobot-v1 algo=dqn", "Acrobot-v1-dqn"),
        ("env.target=mpe2.simple_spread_v3:parallel_env", "simple_spread_v3-ppo"),
        ("env.target=vmas:make_env +env.kwargs.scenario=balance", "balance-ppo"),
        ("env.target=vmas:make_env +env.kwargs.id=4711x secrets.mask=[env.kwargs.id]", "vmas-ppo"),
        ("env.target=maze/envs/env.py:makeEnv", "maze-ppo"),
        ("env.target=maze/envs/env.py:MazeEnv", "MazeEnv-ppo"),
    ],
)
def test_a_runs_name_tells_its_env(tmp_path, settings, name):
    (tmp_path / "maze/envs").mkdir(parents=True)
    (tmp_path / "maze/envs/env.py").touch()
    assert run_name(load_config(settings.split())) == name
