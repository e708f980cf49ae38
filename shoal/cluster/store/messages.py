"""Messages as JSON, so that people and other programs can read the store and the manifests."""

from typing import TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

_M = TypeVar("_M", bound=Message)


def encode(message: Message) -> bytes:
    return json_format.MessageToJson(
        message,
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=True,
        indent=None,
        sort_keys=True,
    ).encode()


def decode(text: bytes, kind: type[_M]) -> _M:
    """Raises ValueError if the text is no such message."""
    try:
        return json_format.Parse(text, kind(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise ValueError(str(error)) from None
