from pathlib import Path

import pytest

from shoal import ShoalError
from shoal.process.settings import Settings


def test_a_flag_beats_a_variable_which_beats_the_file(monkeypatch):
    Path("c.yaml").write_bytes(
        b"\xef\xbb\xbfpservers: 2\r\nlease-ttl: 3\r\ntrainers: 4\r\njob: 007\r\n"
    )
    monkeypatch.setenv("SHOAL_LEASE_TTL", "5")
    monkeypatch.setenv("SHOAL_TRAINERS", "6")
    settings = Settings.load({"trainers": "7", "pservers": None}, "c.yaml")
    assert (settings.pservers, settings.lease_ttl, settings.trainer_count, settings.job) == (
        2,
        5,
        7,
        "007",
    )


def test_children_get_the_same_settings(monkeypatch):
    settings = Settings.load(
        {"etcd": "http://a:1/, b", "dir": "x y", "listen": "[::1]", "job": "$j\n"}
    )
    assert (settings.etcd, settings.listen) == ("a:1,b:2379", "[::1]:0")
    for name, value in settings.environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load() == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("pserver: 2", "unknown key 'pserver'. Did you mean 'pservers'"),
        ("zzz: 2", "unknown key 'zzz'. The keys are etcd, "),
        ("pservers: two", "pservers in 'c.yaml' must be a whole number of at least 1, not 'two'"),
        ("lease_ttl: nan", "must be a number of seconds"),
        ("transport: [grpc]", "must be a single value"),
        ("etcd: https://a,http://b", "must be http://HOST:PORT"),
        ("- a", "must hold lines of the form"),
        ("a: [", "Cannot read the config file"),
    ],
)
def test_a_bad_config_names_the_cause(text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(ShoalError, match=message):
        Settings.load({}, "c.yaml")
