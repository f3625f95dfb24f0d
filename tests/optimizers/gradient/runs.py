"""Short real training runs."""

import json
from pathlib import Path

import gin

from tests.support import mlcompopt

DEFAULTS = Path(__file__).parents[3] / "gin_configs" / "defaults.gin"
QUICK = (
    "Collection.modules_per_round=4",
    "Collection.samples_per_module=2",
    "WarmStart.thresholds=[25, 60]",
    "WarmStart.modules=4",
)


def train_arguments(root, corpus, *flags, rounds=3, bindings=()):
    settings = [*QUICK, f"Collection.rounds={rounds}", *bindings]
    common = ["train", f"--root_dir={root}", f"--data_path={corpus}", "--clang_path=wheel"]
    return [*common, *(f"--gin_bindings={setting}" for setting in settings), *map(str, flags)]


def train(*arguments, check=True, fresh=False, **options):
    return mlcompopt(*train_arguments(*arguments, **options), check=check, fresh=fresh)


def lines(path):
    """The whole lines of a log that may be missing or growing."""
    text = path.read_text() if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def latest(root):
    return (root / "latest_policy" / "policy.json").read_bytes()


def default_settings(kind):
    """One of the settings classes, as the default gin file fills it in."""
    try:
        gin.parse_config_file(str(DEFAULTS), skip_unknown=True)
        return kind()
    finally:
        gin.clear_config()
