"""NVRTC refuses a header that starts with a byte order mark, so it is given copies without them.

Headers find each other by relative paths, so all of the user's are copied, each to its own path
below a temporary folder.
"""

import codecs
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from .includes import read_options

MARK = "\ufeff"
_ABSOLUTE_NAME = re.compile(r'(?<=["<])/[^">\n]*+')
_HEADER_OPTION = re.compile(r"^\s*(?:(?:-include|--pre-include)=)?\s*")


class UnmarkedCopies:
    def __init__(self, root: str, paths: Collection[str]) -> None:
        """`paths` are all those that lead to a header."""
        self._root = root
        self._paths = paths
        for file in {os.path.realpath(path) for path in paths}:
            text = Path(file).read_bytes().removeprefix(codecs.BOM_UTF8)
            copy = self.path(file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(os.fsencode(self.text(os.fsdecode(text))))
        # A file must stay one file however it is reached, or #pragma once would not hold.
        for path in sorted(paths, key=len):
            for step in (*reversed(Path(path).absolute().parents), Path(path)):
                copy, real = self.path(step), self.path(os.path.realpath(step))
                if step.is_dir():
                    real.mkdir(parents=True, exist_ok=True)
                if not copy.exists():
                    copy.symlink_to(real)

    def path(self, path: str | Path) -> Path:
        return Path(f"{self._root}{Path(path).absolute()}")

    def text(self, text: str) -> str:
        """Point the includes that have absolute paths at the copies."""
        return _ABSOLUTE_NAME.sub(
            lambda name: self._root + name[0] if name[0] in self._paths else name[0], text
        )

    def options(self, options: Sequence[str]) -> tuple[str, ...]:
        folders, pre_includes = read_options(options)
        changed = [f"-I{self.path(folder)}" for folder in folders]
        for option in options:
            name = _HEADER_OPTION.sub("", option).strip()
            is_copied = name in pre_includes and name in self._paths
            changed.append(option.replace(name, str(self.path(name))) if is_copied else option)
        return tuple(changed)
