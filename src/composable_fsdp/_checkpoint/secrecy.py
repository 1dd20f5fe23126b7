"""Keeps a store's credentials out of messages."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|sas|connection|cookie", re.IGNORECASE)
_STORE_VARIABLE = re.compile("^(AWS|AZURE|FSSPEC|GCS|GOOGLE|S3|STORAGE)_|_PROXY$", re.IGNORECASE)
_PASSWORD = re.compile(r"://[^/:]*:((?:(?!::).)*)@")
_ENDPOINT_PASSWORD = re.compile(r"^(?:\w+://)?[^/:]*:(?!//)(.*)@")
"""An endpoint may lack its scheme, and is no chain of URLs with `::` between them."""
_QUERY = re.compile(r"\?(.+?)(?=::|$)")
"""It may hold a signature."""
_WEB_USER = re.compile(r"https?://([^/:?#]*)(?::(?:(?!::).)*)?@", re.IGNORECASE)
"""It may be a token. In other URLs it names an account or a container."""
_SHORTEST = 4
"""To hide a shorter string wherever it occurs would garble the text."""


def secrets_in(url: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """Those of the URL, the options and the environment, as a library may repeat them. Longest first."""
    environment = {name: value for name, value in os.environ.items() if _STORE_VARIABLE.search(name)}
    found = {*_in_url(url), *_in_options([options, environment], is_secret=False)}
    found |= {
        form for secret in found for form in (unquote(secret), quote(secret, safe="", errors="replace"))
    }
    return tuple(sorted((secret for secret in found if len(secret) >= _SHORTEST), key=len, reverse=True))


def _in_url(url: str, pattern: re.Pattern[str] = _PASSWORD) -> Iterator[str]:
    for password in pattern.findall(url):
        yield from (password, *re.split(r"[/?#@:\[\]]", password))  # A parser may cut it at any of these.
    for query in _QUERY.findall(url):
        yield from (query, *query.split("/"))
    yield from (user for user in _WEB_USER.findall(url) if len(user) >= 2 * _SHORTEST)


def _in_options(value: object, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _in_options(item, is_secret=is_secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _in_options(item, is_secret=is_secret)
    elif isinstance(value, bytes) and is_secret:
        yield from (repr(value)[2:-1], value.decode(errors="replace"))
    elif isinstance(value, str):
        yield from _in_url(value, _ENDPOINT_PASSWORD)
        if is_secret:
            yield from (value, value.rpartition(" ")[2])  # as in "Bearer ..."
            for name, item in re.findall(r"(\w+)=([^;&]+)", value):  # a connection string or a signature
                if name == "sig" or _SECRET_NAME.search(name) or "Signature" in name:
                    yield item


def hidden(text: str, secrets: Sequence[str]) -> str:
    """Any URL loses its password and its query too, since a library may have it from a file of its own."""
    for secret in secrets:
        text = re.sub(re.escape(secret), "***", text, flags=re.IGNORECASE)
    return re.sub(r"\S*://\S+", lambda url: printable_url(url[0]), text)


def printable_url(url: str) -> str:
    """The patterns may overlap."""
    matches = (found for pattern in (_PASSWORD, _QUERY, _WEB_USER) for found in pattern.finditer(url))
    secret = {at for found in matches for at in range(*found.span(1))}
    return "".join("***" * (at - 1 not in secret) if at in secret else char for at, char in enumerate(url))
