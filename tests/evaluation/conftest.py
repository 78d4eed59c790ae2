import pytest
import torch

from tests.evaluation import envs


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """As the commands have. On a busy machine, threads that wait for each other slow a small step tenfold."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def calls():
    """What the hook `note` was given: the env, its `t` at the time, and the step."""
    envs.CALLS.clear()
    return envs.CALLS
