"""The commands, and the settings that each takes."""

import typer

from shoal.cli import checkpoints, control, data, roles
from shoal.cli.options import add_command
from shoal.cluster import lifeline

app = typer.Typer(
    help="Parameter-server training for PyTorch that survives the death of any process.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_WHERE = ("etcd", "job", "dir")
_MASTER = ("pservers", "checkpoint_interval", "keep_checkpoints", "task_timeout")
_TRAINER = ("threads", "transport")

add_command(
    app,
    roles.run,
    *_WHERE,
    "trainers",
    *_MASTER,
    *_TRAINER,
    "max_memory",
    "listen",
    "lease_ttl",
    script=True,
)
add_command(app, roles.master, *_WHERE, *_MASTER, "transport", "listen", "lease_ttl")
add_command(app, roles.pserver, *_WHERE, "max_memory", "transport", "listen", "lease_ttl")
add_command(app, roles.trainer, *_WHERE, *_TRAINER, "lease_ttl", script=True)
add_command(app, control.status, *_WHERE, "json")
add_command(app, control.scale, *_WHERE, "pservers")
add_command(app, control.stop, *_WHERE)
app.command()(checkpoints.checkpoints)
app.command()(checkpoints.export)
app.add_typer(data.app, name="data")


def main() -> None:
    lifeline.hold()
    app(prog_name="shoal")
