import shlex

import pytest

from rlops.config.loading import load_config
from rlops.config.overrides import overrides_from_dict
from rlops.errors import ConfigError


def load(line=""):
    return load_config(shlex.split(line))


def load_dict(nested):
    return load_config([*overrides_from_dict(nested)])


def refusal(function, *args, **kwargs):
    with pytest.raises(ConfigError) as caught:
        function(*args, **kwargs)
    return str(caught.value)
