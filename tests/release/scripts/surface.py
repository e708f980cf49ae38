"""The public surface, as a list of facts that a later release may only add to."""

import inspect
import re
import subprocess
import sys

import torch

import shoal

PROTOCOLS = {"__call__", "__enter__", "__exit__", "__iter__", "__next__"}


def api():
    """`required` has each callable's parameters without a default, to which nothing may be added."""
    facts, required = [], {}

    def note_call(name, function):
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # it is Python's own
            return
        required[name] = []
        for place, each in enumerate(parameters):
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                facts.append(f"{name} takes {each.kind.description} arguments")
                continue
            where = "" if each.kind is each.KEYWORD_ONLY else f" at {place}"
            default = "" if each.default is each.empty else f"={each.default!r}"
            facts.append(f"{name} takes {each.name}{default}, {each.kind.description}{where}")
            required[name] += [] if default else [each.name]

    public = {name: getattr(shoal, name) for name in shoal.__all__}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    for name, value in public.items():
        facts.append(f"shoal has {name}")
        if callable(value):
            note_call(name, value)
    for name, kind in classes.items():
        bases = classes | {"Module": torch.nn.Module, "Exception": Exception}
        facts += [f"{name} is a {base}" for base in bases if issubclass(kind, bases[base])]
        for member in filter(_is_public, dir(kind)):
            facts.append(f"{name} has {member}")
            if inspect.isroutine(value := getattr(kind, member)):
                note_call(f"{name}.{member}", value)
            elif isinstance(value, property) and value.fset:
                facts.append(f"{name}.{member} can be set")
    # Some of a Trainer's documented members are its instance's.
    model = torch.nn.Linear(1, 1)
    for member in filter(
        _is_public, vars(shoal.Trainer(model, torch.optim.SGD(model.parameters())))
    ):
        facts += [f"Trainer has {member}"]
    return {"facts": facts, "required": required}


def _is_public(name):
    return not name.startswith("_") or name in PROTOCOLS


def commands(words=()):
    """What `--help` says of a command and of those under it."""
    name = " ".join(["shoal", *words])
    text = subprocess.check_output(
        [sys.executable, "-P", "-m", "shoal", *words, "--help"], text=True
    )
    options, _, listed = text.partition("\nOptions:\n")[2].partition("\nCommands:\n")
    facts = [f"{name} is a command"]
    for flags in re.findall(r"^  (-.*?)(?:  |$)", options, re.M):
        facts += [f"{name} takes {flag}" for flag in re.findall(r"(?<![\w-])--?\w[\w-]*", flags)]
    facts += [f"{name} reads {variable}" for variable in re.findall(r"SHOAL_\w+", options)]
    for word in re.findall(r"^  (\w\S*)", listed, re.M):
        facts += commands([*words, word])
    return facts
