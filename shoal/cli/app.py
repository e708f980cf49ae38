"""The commands, and the settings that each takes."""

import typer

from shoal.cli import checkpoints, control, dashboard, data, roles, status
from shoal.cli.options import add_command
from shoal.process import lifeline

app = typer.Typer(
    help="Parameter-server training for PyTorch that survives the death of any process.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_ETCD = ("etcd_ca", "etcd_cert", "etcd_key", "etcd_user", "etcd_password_file")
_WHERE = ("etcd", "job", "dir", *_ETCD)
_TLS = ("tls_ca", "tls_cert", "tls_key", "tls_name")
_CALLER = (*_WHERE, "token_file", *_TLS)
_ROLE = (*_CALLER, "transport", "lease_ttl", "storage_timeout", "grace_period")
_SERVER = (*_ROLE, "listen", "advertise", "insecure", "metrics")
_MASTER = ("pservers", "checkpoint_interval", "keep_checkpoints", "task_timeout")
_LAUNCHER = ("trainers", "nodes", "node_rank", "head", "ray", "ray_resources", "dashboard")
_SHARD = ("max_memory", "allow_optimizer")

add_command(app, roles.run, *_LAUNCHER, *_MASTER, "threads", *_SHARD, *_SERVER, script=True)
add_command(app, roles.master, *_MASTER, *_SERVER)
add_command(app, roles.pserver, *_SHARD, *_SERVER, "tcp_port")
add_command(app, roles.trainer, "threads", *_ROLE, script=True)
add_command(app, status.status, "json", "watch", *_CALLER)
add_command(app, dashboard.dashboard, "listen", "advertise", *_CALLER)
add_command(app, status.health, "listen", *_TLS)
add_command(app, control.scale, *_CALLER, asks=("pservers", "trainers"))
add_command(app, control.stop, *_CALLER)
add_command(app, control.clean, *_CALLER)
app.command()(checkpoints.checkpoints)
app.command()(checkpoints.export)
app.add_typer(data.app, name="data")


def main() -> None:
    lifeline.hold()
    app(prog_name="shoal")
