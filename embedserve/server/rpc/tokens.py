"""Bearer tokens, their roles, and the role that each call needs."""

import hashlib
import hmac
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

from embedserve.core.errors import InvalidArgument, PermissionDenied, Unauthenticated
from embedserve.wire.credentials import is_token

_SHORTEST = 16


class Role(IntEnum):
    """Each includes those before it."""

    read = 1
    write = 2
    admin = 3


# A method that is not listed needs admin.
_NEEDED = {
    **dict.fromkeys(("Lookup", "LookupStream", "Contains", "Scan", "Count", "Digest"), Role.read),
    **dict.fromkeys(("DescribeTable", "ListTables", "ListGroups", "ListSnapshots"), Role.read),
    **dict.fromkeys(("GetShardMap", "GetStatus", "ListModels"), Role.read),
    **dict.fromkeys(("GetActivity", "GetHotKeys", "TopK", "TopKStream"), Role.read),
    **dict.fromkeys(("Changes", "GetMatrix", "ShardChanges", "AwaitChanges"), Role.read),
    "Copy": Role.write,  # and a key that only the gateway has
    **dict.fromkeys(("Push", "PushStream", "CreateTable", "AlterTable"), Role.write),
    **dict.fromkeys(("SetProjection", "DropProjection"), Role.write),
}


@dataclass(frozen=True)
class Tokens:
    """Only digests are kept, so that no log or copy of this can give a token away."""

    roles: tuple[tuple[bytes, Role], ...] = field(default=(), repr=False)

    def __bool__(self) -> bool:
        return bool(self.roles)

    def plus(self, token: str, role: Role) -> "Tokens":
        return Tokens((*self.roles, (_digest(token), role)))

    def check(self, method: str, authorization: str | None) -> None:
        """Without any tokens, everyone may do everything."""
        if not self.roles:
            return
        scheme, _, token = (authorization or "").partition(" ")
        digest = _digest(token.strip())
        # Every digest is compared, in constant time, whichever one matches.
        granted = max(role * hmac.compare_digest(known, digest) for known, role in self.roles)
        if not granted or scheme.lower() != "bearer":
            raise Unauthenticated(
                "the token is not known" if token else "this server needs a token"
            )
        needed = role_for(method)
        if granted < needed:
            raise PermissionDenied(
                f"{method} needs the role {needed.name}; this token has {Role(granted).name}"
            )


def role_for(method: str) -> Role:
    return _NEEDED.get(method, Role.admin)


def load_tokens(file: Path | None, listed: str | None) -> Tokens:
    """Entries are ROLE:TOKEN, one a line in the file, and between commas in the list."""
    tokens = Tokens()
    for place, entry in _entries(file, listed):
        role, token = [*re.split(r"\s*[:\s]\s*", entry, maxsplit=1), ""][:2]
        # What is wrong may be a token, so no message repeats it.
        if role.lower() not in Role.__members__:
            raise InvalidArgument(f"{place}: expected ROLE:TOKEN, the role read, write or admin")
        if not is_token(token) or len(token) < _SHORTEST or token[0] in "\"'":
            raise InvalidArgument(
                f"{place}: a token must be at least {_SHORTEST} characters of printable ASCII, "
                "unquoted, without spaces or commas"
            )
        if any(known == _digest(token) for known, _ in tokens.roles):
            raise InvalidArgument(f"{place}: this token is given twice")
        tokens = tokens.plus(token, Role[role.lower()])
    if (file or listed is not None) and not tokens:
        raise InvalidArgument(f"{file or 'the setting tokens'} holds no token")
    return tokens


def _entries(file: Path | None, listed: str | None) -> Iterator[tuple[str, str]]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines() if file else []
    except OSError as error:
        raise InvalidArgument(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidArgument(f"{file} is not UTF-8 text") from None
    places = [(f"{file}, line", lines), ("tokens, entry", re.split("[,\n]", listed or ""))]
    for place, entries in places:
        for number, entry in enumerate(map(str.strip, entries), 1):
            if entry and not entry.startswith("#"):
                yield f"{place} {number}", entry


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()
