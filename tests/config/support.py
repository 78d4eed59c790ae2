import shlex

import pytest

from rlops.config.loading import load_config
from rlops.errors import ConfigError


def load(line=""):
    return load_config(shlex.split(line))


def refusal(function, *args, **kwargs):
    with pytest.raises(ConfigError) as caught:
        function(*args, **kwargs)
    return str(caught.value)
