"""Finds the headers that a compile may read, for the cache's key.

This is no preprocessor. It takes every branch and looks in every folder, since a header too many
only costs a compile, while one too few runs old code. What it cannot follow is not cached.
"""

import functools
import hashlib
import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# Newlines are left out, or each blank line would start a search through all the later ones.
_BLANKS = r"[^\S\n]*+"
_HASH = rf"(?:^|\*/){_BLANKS}(?:#|%:){_BLANKS}"
_NAME = rf'{_BLANKS}(?:"([^"\n]*+)"|<([^>\n]*+)>)'
# A comment after the hash may hide an include, so that matches too, with no name.
_INCLUDE = re.compile(rf"{_HASH}(?:(?:include|include_next|embed)\b(?:{_NAME})?|/\*)", re.MULTILINE)
_DIRECTIVE = re.compile(rf"{_BLANKS}#{_BLANKS}(\w+)")
_TEST = r"__has_(?:include|include_next|embed)\b"
_PRESENCE_TEST = re.compile(rf"\b(?:(defined)[\s(]++{_TEST}|{_TEST}(?:{_BLANKS}\({_NAME})?)")
_CONTINUATION = re.compile(r"\\\r?\n")

_FOLDER_OPTIONS = ("-I", "--include-path")
_HEADER_OPTIONS = ("-include", "--pre-include")
# These take a value that is never a file, and it may come as the next option.
_WORD_OPTIONS = (
    *("-D", "--define-macro", "-U", "--undefine-macro", "-arch", "--gpu-architecture"),
    *("-std", "--std", "-dopt", "--dopt", "-Ofc", "--Ofast-compile"),
)
# Any other must be a switch, or have a value such as 64, true or -O3.
_PLAIN_OPTION = re.compile(r"(?:-[\w-]++=)?(?:-[\w-]++|[\d,]++|true|false)")


class _InDoubt(Exception):
    """The compile may read a file that cannot be named here."""


@dataclass(frozen=True)
class Includes:
    # By each path that led to a header: the file that it is, and a digest of its bytes.
    contents: dict[str, tuple[str, str]] = field(default_factory=dict)
    # These change with any edit, even one that was undone, so they are left out of the key.
    stamps: dict[str, tuple[int, ...]] = field(default_factory=dict)


def find_includes(
    text: str, path: Path | None, options: Sequence[str], toolkit: Sequence[Path]
) -> Includes | None:
    """None if a macro, an option or an unreadable file hides what the compile depends on."""
    try:
        folders, pre_includes = read_options(options)
        unread = [("", pre_includes), (str(path.parent) if path else "", _names(text))]
        return _follow(unread, folders, tuple(f"{os.path.realpath(each)}/" for each in toolkit))
    except (_InDoubt, OSError, ValueError):
        return None


def read_options(options: Sequence[str]) -> tuple[list[str], list[str]]:
    """The folders to search, and the headers to include first."""
    folders, headers = [], []
    remaining = iter(options)
    for option in map(str.strip, remaining):
        flag, equals, value = option.partition("=")
        if option.startswith(("-I", "-D", "-U")):
            flag, value = option[:2], option[2:].removeprefix("=")
        if flag in (*_FOLDER_OPTIONS, *_HEADER_OPTIONS, *_WORD_OPTIONS):
            value = (value if value or equals else next(remaining, "")).strip()
        elif "pch" in flag or not _PLAIN_OPTION.fullmatch(option):
            raise _InDoubt
        if flag in _FOLDER_OPTIONS:
            folders.append(value)
        elif flag in _HEADER_OPTIONS:
            headers.append(value)
        elif _PRESENCE_TEST.search(value):
            raise _InDoubt
    return folders, headers


def _follow(
    unread: list[tuple[str, list[str]]], folders: list[str], toolkit: tuple[str, ...]
) -> Includes:
    """Each item of `unread` is a file's folder and the names that the file includes."""
    found, tried = Includes(), set()
    real_folder = functools.cache(os.path.realpath)
    while unread:
        here, names = unread.pop()
        for path in (os.path.join(folder, name) for name in names for folder in (here, *folders)):
            if path in tried:
                continue
            tried.add(path)
            if stamp := _stamp(path):
                # A symlinked header's includes are found beside the symlink, not its target.
                folder = real_folder(os.path.dirname(path))
                file = os.path.join(folder, os.path.basename(path))
                file = os.path.realpath(file) if os.path.islink(file) else file
                digest, more = (
                    _read_toolkit(file, stamp) if file.startswith(toolkit) else _read(file)
                )
                found.contents[path], found.stamps[path] = (file, digest), stamp
                unread.append((folder, more))
    return found


def _stamp(path: str) -> tuple[int, ...] | None:
    """None if there is no header at that path."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(status.st_mode):
        return None
    if not stat.S_ISREG(status.st_mode):
        raise _InDoubt  # Reading a pipe here would take its bytes from the compiler.
    return status.st_ino, status.st_size, status.st_ctime_ns


def _read(file: str) -> tuple[str, list[str]]:
    digest, text = _digest_and_text(file)
    return digest, _names(text)


@functools.lru_cache(maxsize=8192)
def _read_toolkit(file: str, stamp: tuple[int, ...]) -> tuple[str, list[str]]:
    """CUDA's headers are big and seldom change. Their macros are trusted to name only each other.

    They are followed all the same, since they may include a header from one of the user's folders.
    """
    digest, text = _digest_and_text(file)
    return digest, [name for name in _mentions(text) if name]


def _digest_and_text(file: str) -> tuple[str, str]:
    data = Path(file).read_bytes()
    return hashlib.sha256(data).hexdigest(), data.decode("utf-8-sig", "surrogateescape")


def _names(text: str) -> list[str]:
    names = []
    for name in _mentions(text):
        if name is None:
            raise _InDoubt  # Stop now: each unclosed name costs a search to its line's end.
        names.append(name)
    return names


def _mentions(text: str) -> Iterator[str | None]:
    """Each header that is included or tested for, or None for one that is not spelled out."""
    text = _CONTINUATION.sub("", text)
    for match in _INCLUDE.finditer(text):
        yield match[1] or match[2]
    for line in text.split("\n"):
        if "__has_" not in line:
            continue
        directive = start[1] if (start := _DIRECTIVE.match(line)) else None
        if directive not in ("ifdef", "ifndef", "else", "endif"):
            for test in _PRESENCE_TEST.finditer(line):
                if not test[1]:
                    # In a macro, the name may be a parameter, or be looked for from another file.
                    yield (test[2] or test[3]) if directive in ("if", "elif") else None
