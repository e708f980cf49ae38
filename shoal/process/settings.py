"""Settings: a flag beats a SHOAL_* variable, which beats a key of the config file."""

import codecs
import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import partial
from ipaddress import IPv6Address
from pathlib import Path
from typing import Any

import yaml

from shoal.errors import ShoalError
from shoal.files import Location, given_location

HTTPS = "https://"
ANYWHERE = "0.0.0.0:0"  # every address of a host, and a free port
_SECRETS = ("token", "etcd_password")
REPEATED = ("allow_optimizer",)  # flags whose values add up, with commas between them
_LEVELS = ("debug", "info", "warning", "error")
_MOST_SECRET_BYTES = 4096


def _count(text: str, least: int = 1) -> int:
    if not re.fullmatch("[0-9]{1,6}", text) or int(text) < least:
        raise ValueError(f"a whole number of at least {least}")
    return int(text)


def _amounts(text: str) -> str:
    one = r"[^\s=,]+=[0-9]+(\.[0-9]+)?"
    if not re.fullmatch(f"{one}(,{one})*", text):
        raise ValueError("NAME=AMOUNT, or several with commas between them, as in CPU=4,GPU=1")
    return text


def _port(text: str) -> int:
    if not re.fullmatch("[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError("a port, from 0 to 65535")
    return int(text)


def _seconds(least: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= float(text) < math.inf:
                return float(text)
        raise ValueError(f"a number of seconds, at least {least:g}")

    return parse


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    if match:
        base, power = 1024 if match[3] else 1000, " KMGT".index(match[2] or " ")
        if (size := int(float(match[1]) * base**power)) >= 1 << 20:
            return size
    raise ValueError("a size of at least 1Mi, such as 512Mi or 8G")


def _choice(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return parse


def _switch(text: str) -> bool:
    return _choice("true", "false", "1", "0", "yes", "no")(text) in ("true", "1", "yes")


def _address(text: str, default_port: int = 0) -> str:
    with suppress(ValueError):  # as Kubernetes gives a pod's address
        text = f"[{IPv6Address(text)}]"
    match = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(?::([0-9]{1,5}))?", text)
    if not match or match[1].isdecimal() or int(match[2] or 0) > 65535:
        raise ValueError("HOST, HOST:PORT or [IPV6]:PORT")
    return f"{match[1]}:{match[2] or default_port}"


def _endpoints(text: str) -> str:
    if "@" in text:  # not a ValueError, whose message would repeat the password
        raise ShoalError(
            "etcd's URL must not hold a user or password. Use --etcd-user and SHOAL_ETCD_PASSWORD."
        )
    urls = [url.strip().rstrip("/") for url in text.split(",")]
    scheme = HTTPS * urls[0].startswith(HTTPS)
    try:
        return ",".join(scheme + _address(u.removeprefix(scheme or "http://"), 2379) for u in urls)
    except ValueError:
        raise ValueError(
            "http://HOST:PORT or https://HOST:PORT, or several of one kind with commas between them"
        ) from None


def resolved(given: str | os.PathLike[str]) -> Location:
    place = given_location(given)
    return place.resolve() if isinstance(place, Path) else place


def _interval(text: str) -> float | None:
    try:
        return None if text.lower() == "auto" else _seconds(0)(text)
    except ValueError as wanted:
        raise ValueError(f"auto or {wanted}") from None


def _file(text: str) -> Path:
    # Not resolved: a Secret's files are links, which move when it is renewed.
    return Path(text).expanduser().absolute()


def _setting(default: Any, parse: Callable[[str], Any], metavar: str, help: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help})


@dataclass(frozen=True)
class Settings:
    etcd: str | None = _setting(
        None, _endpoints, "URL", "etcd's endpoints, with commas. Without it, the store is in DIR."
    )
    job: str | None = _setting(None, str, "NAME", "The job's name in etcd.")
    dir: Location | None = _setting(
        None, resolved, "DIR", "The job's folder, which every role sees: a path, or a bucket's URL."
    )
    nodes: int | None = _setting(None, _count, "N", "How many machines run this same command.")
    node_rank: int | None = _setting(
        None, partial(_count, least=0), "R", "Which of them this is, from 0."
    )
    head: str | None = _setting(
        None, _address, "HOST:PORT", "Where node 0 serves the store, if there is no etcd."
    )
    ray: str | None = _setting(None, str, "ADDRESS", "Run on this Ray cluster. It may be auto.")
    ray_resources: str | None = _setting(
        None, _amounts, "NAME=AMOUNT", "What a trainer needs of Ray, as in CPU=4,GPU=1."
    )
    trainers: int | None = _setting(
        None, _count, "N", "How many trainers each node has, or a job on Ray. Default: 1."
    )
    pservers: int | None = _setting(None, _count, "N", "How many shards the job has. Default: 1.")
    threads: int | None = _setting(
        None, _count, "N", "Torch threads in each trainer. A sync job defaults to 1."
    )
    transport: str = _setting(
        "auto",
        _choice("auto", "tcp", "grpc"),
        "auto|tcp|grpc",
        "auto uses shared memory within a host, and TCP between hosts.",
    )
    listen: str | None = _setting(
        None, _address, "HOST[:PORT]", "Where to serve. Default: loopback, or anywhere with nodes."
    )
    tcp_port: int = _setting(
        0, _port, "PORT", "The port of a shard's TCP lane. Default: a free one."
    )
    advertise: str | None = _setting(
        None, _address, "HOST[:PORT]", "Where others call this process, if not where it listens."
    )
    metrics: str | None = _setting(None, _address, "HOST[:PORT]", "Where to serve Prometheus.")
    token_file: Path | None = _setting(
        None, _file, "FILE", "A file with the job's token. Or put the token in SHOAL_TOKEN."
    )
    insecure: bool = _setting(False, _switch, "", "Listen beyond loopback with no token.")
    tls_ca: Path | None = _setting(None, _file, "FILE", "Who signs the roles' certificates.")
    tls_cert: Path | None = _setting(None, _file, "FILE", "This process's certificate.")
    tls_key: Path | None = _setting(None, _file, "FILE", "That certificate's key.")
    tls_name: str = _setting("shoal", str, "NAME", "The DNS name in the roles' certificates.")
    etcd_ca: Path | None = _setting(None, _file, "FILE", "Who signed etcd's certificate.")
    etcd_cert: Path | None = _setting(None, _file, "FILE", "A client certificate for etcd.")
    etcd_key: Path | None = _setting(None, _file, "FILE", "That certificate's key.")
    etcd_user: str | None = _setting(None, str, "NAME", "The user to log in to etcd as.")
    etcd_password_file: Path | None = _setting(
        None, _file, "FILE", "A file with that user's password. Or put it in SHOAL_ETCD_PASSWORD."
    )
    lease_ttl: float = _setting(
        10.0, _seconds(1), "SECONDS", "How soon a silent process counts as dead."
    )
    task_timeout: float = _setting(
        60.0, _seconds(0.5), "SECONDS", "How soon a stalled trainer's tasks go to others."
    )
    checkpoint_interval: float | None = _setting(
        None, _interval, "auto|SECONDS", "How much work a shard's death may cost. Default: auto."
    )
    storage_timeout: float = _setting(
        600.0, _seconds(0), "SECONDS", "How long a job waits for data or a folder that is away."
    )
    # Kubernetes allows 30 s by default.
    grace_period: float = _setting(
        25.0, _seconds(0), "SECONDS", "How long after SIGTERM a process waits for a checkpoint."
    )
    keep_checkpoints: int = _setting(3, _count, "N", "How many checkpoints to keep for recovery.")
    max_memory: int | None = _setting(
        None, _size, "SIZE", "A shard's most memory. Default: 85% of what its container allows."
    )
    allow_optimizer: str | None = _setting(
        None,
        str,
        "MODULE.CLASS",
        "An optimizer of your own that shards may run. It may be repeated.",
    )
    log_level: str | None = _setting(
        None, _choice(*_LEVELS), "LEVEL", "debug, info, warning or error."
    )
    log_format: str = _setting("text", _choice("text", "json"), "text|json", "Of the log's lines.")
    dashboard: bool = _setting(False, _switch, "", "Serve the job's page on loopback meanwhile.")
    json: bool = _setting(False, _switch, "", "Print JSON.")
    watch: bool = _setting(False, _switch, "", "Keep showing the status until the job ends.")
    # Secrets are no flags, which anyone can read in the list of processes.
    token: str = field(default="", repr=False)
    etcd_password: str = field(default="", repr=False)

    @property
    def shards(self) -> int:
        return self.pservers or 1

    @property
    def trainer_count(self) -> int:
        return self.trainers or 1

    @property
    def trainer_resources(self) -> dict[str, float]:
        pairs = re.findall("([^=,]+)=([^,]+)", self.ray_resources or "")
        return {name: float(amount) for name, amount in pairs}

    @property
    def listening(self) -> str:
        return self.listen or "127.0.0.1:0"

    @property
    def spans_nodes(self) -> bool:
        return bool(self.head) or (self.nodes or 1) > 1

    @property
    def optimizers_allowed(self) -> list[str]:
        return (self.allow_optimizer or "").replace(",", " ").split()

    @classmethod
    def load(cls, flags: Mapping[str, object] = {}, config: str | None = None) -> "Settings":
        config = config or os.environ.get("SHOAL_CONFIG")
        in_file = _read_config(config) if config else {}
        values = {}
        for name, setting in FLAGS.items():
            sources = (
                (flags.get(name), flag(name)),
                (os.environ.get(variable(name)) or None, variable(name)),
                (in_file.get(name), f"{name} in {config!r}"),
            )
            for value, source in sources:
                if value is not None:
                    values[name] = _parse(setting.metadata["parse"], str(value), source)
                    break
        for name in _SECRETS:
            given = os.environ.get(variable(name), "").strip()
            file = values.pop(f"{name}_file", None)
            from_file = file and (flags.get(f"{name}_file") is not None or not given)
            values[name] = read_secret(file) if from_file else given
        return cls(**values)

    def environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        values = vars(self) | {"config": None}
        return {variable(name): "" if v is None else str(v) for name, v in values.items()}


FLAGS = {setting.name: setting for setting in fields(Settings) if setting.metadata}


def read_secret(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_SECRET_BYTES + 1)
        wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if wide else "utf-8-sig").strip()
    except OSError as error:
        raise ShoalError(f"Cannot read {str(path)!r}: {error.strerror}. Check its path.") from None
    except UnicodeError:
        text = ""
    if not text or "\0" in text or len(raw) > _MOST_SECRET_BYTES:
        raise ShoalError(
            f"{str(path)!r} must hold a secret as text, of 1 to {_MOST_SECRET_BYTES} bytes. "
            "`openssl rand -hex 32` makes one."
        )
    return text


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "SHOAL_" + name.upper()


def _parse(parse: Callable[[str], Any], text: str, source: str) -> Any:
    if not text:
        raise ShoalError(f"{source} is empty. Give it a value, or leave it out.")
    try:
        return parse(text)
    except ValueError as wanted:
        raise ShoalError(f"{source} must be {wanted}, not {text!r}.") from None


def _read_config(path: str) -> dict[str, str]:
    try:
        # BaseLoader leaves every value as text: a job named 007 or "no" keeps its name.
        loaded = yaml.load(Path(path).read_bytes(), yaml.BaseLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise ShoalError(f"Cannot read the config file {path!r}: {error}") from None
    if not isinstance(loaded, dict):
        raise ShoalError(f"{path!r} must hold lines of the form `key: value`.")
    values = {}
    for key, value in loaded.items():
        name = key.replace("-", "_")
        if name not in FLAGS:
            close = difflib.get_close_matches(name, FLAGS, 1)
            remedy = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(FLAGS)}."
            raise ShoalError(f"{path!r} has an unknown key {key!r}. {remedy}")
        if name in ("etcd", *REPEATED) and isinstance(value, list):
            value = ",".join(map(str, value))
        if not isinstance(value, str):
            raise ShoalError(f"{key!r} in {path!r} must be a single value.")
        if value not in ("", "null", "~"):
            values[name] = value
    return values
