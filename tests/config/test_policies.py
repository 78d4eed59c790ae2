import pytest

from rlops.config.policies import map_agents, network_of
from tests.config.support import load, refusal

AGENTS = ["red_0", "red_1", "blue_0"]


@pytest.mark.parametrize(
    ("line", "policies"),
    [
        ("", AGENTS),
        ("+policies.red.agents=[red_*]", ["red", "red", "blue_0"]),
        ("+policies.all.agents=[*,red_0]", ["all", "all", "all"]),
        ("+policies.blue_0.frozen=true", AGENTS),
    ],
)
def test_map_agents(line, policies):
    assert list(map_agents(load(line), AGENTS).items()) == list(zip(AGENTS, policies, strict=True))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("+policies.a.agents=red_* +policies.b.agents=*_0", "red_0 is matched by both"),
        ("+policies.red.frozen=true", "red matches no agent"),
        ("+policies.all={agents:[*],frozen:true}", "Every policy is frozen"),
        ("+policies.red_0.agents=[blue_0]", "named after an agent that it does not match"),
    ],
)
def test_bad_mappings_list_the_agents(line, expected):
    message = refusal(map_agents, load(line), AGENTS)
    assert expected in message and "red_0, red_1, blue_0" in message


def test_a_policys_network_starts_from_the_shared_one_or_its_own_choice():
    config = load(
        "policy.activation=elu +policies.a.network.hidden=[8] +policies.b.network={name:lstm,cell_size:4}"
    )
    assert network_of(config, "unnamed") == config.policy
    assert network_of(config, "a") == load("policy.activation=elu policy.hidden=[8]").policy
    assert network_of(config, "b") == load("policy=lstm policy.cell_size=4").policy
    assert network_of(load("policy=lstm +policies.a.network.name=mlp"), "a") == load().policy
