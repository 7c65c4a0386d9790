"""Finds template kernels in source, to list them in an error. A cubin has only their instances."""

import re

_COMMENT = re.compile(r"//[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TEMPLATE = re.compile(r"\btemplate\s*+<")
_TOKEN = re.compile(r"(\w++)\s*+(\()?|[()]")
_NOT_NAMES = ("requires", "decltype", "__attribute__")


def template_kernels(text: str) -> list[str]:
    names = []
    for declaration in re.split(r"[;{]", _COMMENT.sub(" ", text)):
        before, _, after = declaration.rpartition("__global__")
        if _TEMPLATE.search(before) and (name := _function_name(after)):
            names.append(name)
    return names


def _function_name(declarator: str) -> str | None:
    """The last word before a "(", since `__launch_bounds__(...)` and macros come earlier."""
    name, depth = None, 0
    for token in _TOKEN.finditer(declarator):
        if token[2] and depth == 0 and token[1] not in _NOT_NAMES:
            name = token[1]
        depth += token[0].endswith("(") - (token[0] == ")")
    return name
