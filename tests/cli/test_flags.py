"""The command line and `api` offer the same."""

import dataclasses
import importlib
import inspect

import pytest
from absl import flags

from mlcompopt import api
from mlcompopt.cli.main import _COMMANDS
from mlcompopt.cli.options import RENAMED_FLAGS, WORKER_FLAGS


def defaults_of(command):
    """The command's flags, each with its default."""
    before = set(flags.FLAGS)
    importlib.import_module(f"mlcompopt.cli.{command}").define_flags()
    own = {name: flags.FLAGS[name].default for name in flags.FLAGS if name not in before}
    for name in own:
        delattr(flags.FLAGS, name)
    return own


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_flag_is_an_argument_with_the_same_default(command):
    parameters = inspect.signature(getattr(api, command)).parameters
    assert command in api.__all__
    for name, default in defaults_of(command).items():
        if name in WORKER_FLAGS:
            expected = dataclasses.asdict(parameters["workers"].default)[WORKER_FLAGS[name]]
        else:
            expected = parameters[RENAMED_FLAGS.get(name, name)].default
        if expected is inspect.Parameter.empty:
            assert name in importlib.import_module(f"mlcompopt.cli.{command}").REQUIRED
        elif default == []:  # The flag can be repeated.
            assert expected in (None, ()), name
        else:
            assert default == expected, name
