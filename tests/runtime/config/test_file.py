"""The config file, `--set`, and settings written back as TOML."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import pytest

from rackward.adapters.emulated.backend import Options
from rackward.adapters.registry import BACKENDS, SOURCES, backend_module, source_module
from rackward.events.errors import InputError
from rackward.events.settings import Policy, Rule, Settings, WorkloadClass
from rackward.runtime.config.display import differences, settings_toml
from rackward.runtime.config.file import Config, read_config
from rackward.runtime.config.keys import PoolTable, RemedyTable, RuleTable, TopLevel, ValidationTable
from rackward.runtime.config.notify import NotifyTable
from rackward.runtime.config.settings import apply_sets
from rackward.runtime.nats.options import NatsOptions

FULL = """\
cluster = "prod"
mode = "observe"
[backend]
racks = 3
delay = "5s"
[policy]
hold_after = "1h"
restart_time = 0.5
[pools.train]
racks = "r[001-002]"
mode = "enforce"
spares = 1
[pools."small.racks"]
racks = ["r003"]
[pools."small.racks".policy]
rack_size = 8
[[classes]]
name = "größe"
slice = 8
[[rules]]
partition = ["train", "debug"]
account = 1234
labels = {"example.org/team" = "a"}
restart_safe = true
"""

Read = Callable[..., Config]


@pytest.fixture
def read(tmp_path: Path) -> Read:
    def read(text: str, encoding: str = "utf-8") -> Config:
        (tmp_path / "config.toml").write_text(text, encoding=encoding)
        return read_config(tmp_path / "config.toml")

    return read


def test_an_empty_file_enforces_the_defaults_on_an_emulated_fleet(read: Read) -> None:
    config = read("")
    assert (config.cluster, config.kind, config.settings) == ("default", "emulated", Settings(mode="enforce"))


def test_pools_inherit_what_they_do_not_set(read: Read) -> None:
    train, small = read(FULL).settings.pools.values()
    assert (train.racks, train.mode, small.mode) == (("r001", "r002"), "enforce", "observe")
    assert train.policy == Policy(hold_after=3600, restart_time=0.5, spares=1)
    assert (small.policy.rack_size, small.policy.hold_after) == (8, 3600)


def test_rules_match_on_named_keys_and_labels(read: Read) -> None:
    match = {"partition": ("train", "debug"), "account": ("1234",), "example.org/team": ("a",)}
    assert read(FULL).settings.rules == (Rule(match=match, restart_safe=True),)


def test_the_backend_takes_durations_too(read: Read) -> None:
    assert read(FULL).options == Options(racks=3, delay=5)


@pytest.mark.parametrize("spelling", ["5400", '"5400"', '"90m"', '"1h30m"', '"0-01:30:00"', "01:30:00"])
def test_a_duration_has_many_spellings(read: Read, spelling: str) -> None:
    assert read(f"[policy]\nhold_after = {spelling}").settings.policy.hold_after == 5400


def test_a_file_saved_on_windows_reads_the_same(read: Read) -> None:
    assert read(FULL.replace("\n", "\r\n"), "utf-8-sig") == read(FULL)


@pytest.mark.parametrize(
    "text", ["", FULL, "[policy]\nrack_size = 4\n[pools.a]\nracks = 'x'\nrack_size = 18"]
)
def test_settings_read_back_from_their_toml(read: Read, text: str) -> None:
    settings = read(text).settings
    assert read(settings_toml(settings)).settings == settings


def test_a_small_rack_lowers_the_default_max_slice_and_says_so(read: Read) -> None:
    config = read("[policy]\nrack_size = 4")
    assert config.settings.policy.max_slice == 4
    assert "max_slice falls from 16 to 4" in config.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[policy]\nspare = 1", "config.toml, [policy]: unknown key 'spare' (did you mean 'spares'?)"),
        ("spares = 1", "config.toml: spares does not belong here: put it under [policy]"),
        ("[policy]\nmode = 'observe'", "put it at the top"),
        ("scatter = true", "unknown key 'scatter'"),
        ("mode = 'on'", """takes "enforce" or "observe", not 'on'"""),
        ("[policy]\nspares = true", "takes a whole number"),
        ("[policy]\nbreaker = nan", "takes a number from 0 to 1"),
        ("[policy]\nhold_after = 10m", "(at line 2, column 16)"),
        ("[policy]\nhold_after = 'soon'", "[policy]: hold_after 'soon' is not a duration"),
        ("[policy]\nspares = 18", "set spares below 18"),
        ("[policy]\nmax_slice = 18", "max_slice = 18 is above 16"),
        ("[pools.a]\nracks = 'r[1-2]'\n[pools.b]\nracks = 'r2'", "[pools.b]: rack r2 is in pools a and b"),
        ("[pools.a]\nspares = 1", "[pools.a]: racks is missing"),
        ("[pools.a]\nracks = 'r1'\nspares = 1\npolicy.spares = 0", "[pools.a.policy]: spares is also set"),
        ("[pools.default]\nracks = 'r1'", "under [policy]"),
        ("[[classes]]\nname = 'a'\nslice = 1\n[[classes]]\nname = 'b'", "number 2: slice is missing"),
        ("[rules]\nqos = 'a'", "start each with [[rules]]"),
        ("[[rules]]\nqos = []", "[[rules]] number 1: qos takes text"),
        ("[[sources]]\nkind = 'a'", "kind 'a' is unknown"),
        ("[backend]\nkind = 'emulate'", "did you mean 'emulated'"),
        ("[[rules]]\nlabels.example.org = 'a'", "labels takes a table (quote any key with a dot)"),
        ("[backend]\nkind = 'kubernetes'\nsignals.a = 'bad'", 'or "ignore"'),
        ("[backend]\nrack = 2", "did you mean 'racks'"),
        ("cluster = 'a.b'", "config.toml: cluster name"),
    ],
)
def test_a_mistake_is_named_with_its_table_and_remedy(read: Read, text: str, message: str) -> None:
    with pytest.raises(InputError) as caught:
        read(text)
    assert message in str(caught.value)


@pytest.mark.parametrize("line", ["password = 271828", "password = x271828"])
def test_no_message_shows_a_password(read: Read, line: str) -> None:
    with pytest.raises(InputError) as caught:
        read(f"[nats]\n{line}")
    assert "271828" not in str(caught.value)


def test_set_changes_every_pool(read: Read) -> None:
    before = read(FULL).settings
    assert differences(before, apply_sets(before, ["defrag=off", "spares = 2"])) == [
        "policy.defrag: true -> false",
        "pools.train.spares: 1 -> 2",
        "pools.train.defrag: true -> false",
        "pools.small.racks.defrag: true -> false",
    ]


def test_every_setting_has_a_description() -> None:
    tables = [
        TopLevel,
        NatsOptions,
        Policy,
        PoolTable,
        WorkloadClass,
        RuleTable,
        RemedyTable,
        NotifyTable,
        ValidationTable,
    ]
    tables += [backend_module(kind).Options for kind in BACKENDS]
    tables += [source_module(kind).Options for kind in SOURCES]
    for table in tables:
        for field in msgspec.inspect.type_info(table).fields:
            assert field.type.extra_json_schema["description"].endswith("."), (table, field.name)
