"""The examples' command line, with a YAML file under it."""

import argparse
from pathlib import Path

import yaml


def parse(parser):
    """Adds `--config FILE`, whose keys are the other options' names. The command line beats it."""
    parser.add_argument("--config", type=Path, help="a YAML file of these options")
    parser.formatter_class = argparse.ArgumentDefaultsHelpFormatter
    given = parser.parse_args()
    if not given.config:
        return given
    try:
        settings = yaml.safe_load(given.config.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        parser.error(f"cannot read {str(given.config)!r}: {error}")
    if not isinstance(settings, dict):
        parser.error(f"{str(given.config)!r} must have a line of `name: value` for each option")
    known, words = sorted(vars(given).keys() - {"config"}), []
    for key, value in settings.items():
        name = str(key).replace("-", "_")
        if name not in known:
            parser.error(f"{str(given.config)!r} has no use for {key!r}; choose from {known}")
        # As words of a command line, so that values are checked in the same way.
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        elif value is not None:
            words.append(f"--{flag}={value}")
    return parser.parse_args(namespace=parser.parse_args(words))


def existing_file(parser, args, name):
    path, flag = getattr(args, name), "--" + name.replace("_", "-")
    if not path or not path.is_file():
        parser.error(f"there is no file {str(path)!r} for {flag}" if path else f"give {flag}")
    return path
