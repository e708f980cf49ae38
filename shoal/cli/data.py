"""`shoal data`: looks at a dataset as a job would, and writes it in another format."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shoal.cli.options import refusing
from shoal.errors import ShoalError

if TYPE_CHECKING:
    from shoal.data.local import LocalDataset

app = typer.Typer(help="Look at a dataset, or convert it.", no_args_is_help=True)

Files = Annotated[list[str], typer.Argument(help="Paths, globs, folders or URLs.")]
Format = Annotated[str | None, typer.Option(help="Of the files. Default: what they show.")]
_OPTION = typer.Option(metavar="NAME=VALUE", help="One of format_options; JSON or plain text.")
Options = Annotated[list[str] | None, _OPTION]
_AS_JSON = {"True": "true", "False": "false", "\\t": '"\\t"'}
_MOST_SHOWN_BAD, _MOST_SHOWN_CHARACTERS = 5, 300


@app.command()
def inspect(
    files: Files,
    format: Format = None,
    option: Options = None,
    rows: Annotated[int, typer.Option(min=0, help="How many records to show.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show a dataset's format, records, columns and first rows as Shoal sees them."""
    with refusing("data inspect"), _opened(files, format, option) as dataset:
        report = dataset.report(rows, _MOST_SHOWN_BAD)
    if as_json:
        print(json.dumps(report, indent=2, default=repr))
        return
    columns, bad, first = report.pop("columns"), report.pop("first_bad"), report.pop("first")
    lines = [f"{name.replace('_', ' '):<12} {_plain(value)}" for name, value in report.items()]
    lines += [f"column       {_plain(name)}: {kind}" for name, kind in (columns or {}).items()]
    lines += [f"bad          {reason}" for reason in bad]
    lines += [repr(record)[:_MOST_SHOWN_CHARACTERS] for record in first]
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


@app.command()
def convert(
    files: Files,
    to: Annotated[str, typer.Option(metavar="recordio|tfrecord|parquet", help="What to write.")],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the parts.")],
    parts: Annotated[int, typer.Option(min=1, help="How many files to write.")] = 1,
    format: Format = None,
    option: Options = None,
    max_bad_records: Annotated[int, typer.Option(min=0, help="How many to leave out.")] = 0,
) -> None:
    """Write records as RecordIO or TFRecord, and tabular data as Parquet or tf.train.Example."""
    from shoal.data.convert import check_target, write_parts

    with refusing("data convert"):
        check_target(to, out)
        with _opened(files, format, option, scratch=out.absolute().parent) as dataset:
            dataset.reader.check_bad(max_bad_records)
            written = write_parts(dataset, to, out, parts)
    left_out = f", without {dataset.records - written} bad ones" * (written < dataset.records)
    where = f"{parts} part{'s' * (parts > 1)} in {str(out)!r}"
    print(f"Wrote {written:,} records as {where}{left_out}.")


@contextmanager
def _opened(
    files: list[str], format: str | None, options: list[str] | None, scratch: Path | None = None
) -> Iterator["LocalDataset"]:
    from shoal.data.dataset import Dataset, describe
    from shoal.data.local import LocalDataset

    parsed = dict(map(_option, options or ()))
    dataset = Dataset(files, format=format, batch_size=1, format_options=parsed)
    try:
        if scratch:
            scratch.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".shoal-", dir=scratch) as folder:
            yield LocalDataset(describe(dataset), Path(folder))
    except OSError as error:
        raise ShoalError(f"{error}. Check the paths, and the room on the disk.") from None


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ShoalError(f"--option needs NAME=VALUE, such as header=false, not {text!r}.")
    try:
        return name, json.loads(_AS_JSON.get(value, value))
    except ValueError:
        return name, value


def _plain(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(_plain, value))
    return value if isinstance(value, str) and value.isidentifier() else repr(value)
