"""The `[validation]` table, of which the log gets all but the commands and their floors."""

import tomllib

import msgspec
import pytest

from rackward.events.errors import InputError
from rackward.events.settings import ValidationSettings
from rackward.runtime.config.display import differences, settings_toml
from rackward.runtime.config.file import parse_config
from rackward.runtime.config.settings import apply_sets
from rackward.runtime.config.table import Table

FULL = """[validation]
command = ["diag", "secret-word"]
rack_command = ["all-reduce", "secret-word"]
min_bandwidth = 123
rack_min_bandwidth = 456.5
timeout = "10m"
max_at_once = 5
spares_every = 0
"""
LOGGED = ValidationSettings(timeout=600, max_at_once=5, spares_every=0, tests_racks=True)


def read(text):
    return parse_config(Table(tomllib.loads(text), "config.toml"))


def test_the_commands_and_floors_stay_out_of_the_settings():
    config = read(FULL)
    assert (config.validation.command, config.validation.rack_min_bandwidth) == (
        ("diag", "secret-word"),
        456.5,
    )
    assert config.settings.validation == LOGGED
    assert b"secret" not in msgspec.json.encode(config.settings)


def test_the_settings_survive_policy_show_and_set():
    settings = read(FULL).settings
    assert read(settings_toml(settings)).settings == settings
    assert apply_sets(settings, ["spares=1"]).validation == LOGGED
    assert 'validation.timeout: "10m" -> unset' in differences(settings, read("").settings)


@pytest.mark.parametrize("key", ["timeout", "validation.max_at_once"])
def test_set_says_where_a_key_of_the_table_goes(key):
    with pytest.raises(InputError, match=r"put it under \[validation\], in a file"):
        apply_sets(read(FULL).settings, [f"{key}=1"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("", "command is missing"),
        ('rack_command = ["a"]', "command is missing"),
        ('command = "diag secret-word"', "no shell runs command"),
        ('command = ["a"]\nrack_command = "secret-word"', "no shell runs rack_command"),
        ('command = ["{node}", "secret-word"]', "command must start with a program"),
        ('command = ["a", 2]', "command takes a list"),
        ('command = ["a"]\ntimeout = 0', "leaves no time"),
        ('command = ["a"]\nmin_bandwidth = nan', "min_bandwidth takes a number"),
        ('command = ["a"]\nrack_min_bandwidth = 1', "judges a rack_command"),
        ('command = ["a"]\ntests_racks = true', "remove it"),
    ],
)
def test_a_bad_table_is_refused_without_quoting_a_command(keys, message):
    with pytest.raises(InputError, match=message) as refusal:
        read(f"[validation]\n{keys}")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("via", ["", "ssh one-host", "ssh '{node}"])
@pytest.mark.parametrize(
    "cloud", ['kind = "aws"', 'kind = "gcp"\nproject = "p"\nzone = "z"\nlabels = {fleet = "a"}']
)
def test_a_via_that_cannot_reach_each_node_is_refused(cloud, via):
    with pytest.raises(InputError, match=r"\[backend\]: via"):
        read(f'[backend]\n{cloud}\nvia = "{via}"')
