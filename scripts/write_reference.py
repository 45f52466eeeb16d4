"""Write docs/reference.md from the docstrings."""

import inspect
import re
import sys
from pathlib import Path
from typing import Any

import jaxld
from jaxld import datasets, mixture, multifilter, optax, plot, polynomials, sklearn, theory


def signature(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = [one.replace(annotation=inspect.Parameter.empty) for one in parameters if one.name != "self"]
    return f"`{name}{inspect.Signature(bare)}`"


def prose(item: Any) -> str:
    """The docstring, with its Args and Attributes as lists."""
    text = re.sub(r"\n {8}", " ", inspect.cleandoc(item.__doc__ or ""))
    return re.sub(r"(?m)^ {4}([\w, ]+): ", r"- `\1`: ", re.sub(r"(?m)^(Args|Attributes):$", r"\1:\n", text))


def entry(name: str, item: Any) -> str:
    if not inspect.isclass(item):
        return f"### {name}\n\n{signature(name, item)}\n\n{prose(item)}"
    parts = [f"### {name}", prose(item)]
    if name == "Status":
        parts.append("\n".join(f"- `{status.name}`: {status.message}" for status in item))
    elif item.__module__ in ("jaxld.sklearn", "jaxld.mixture.model"):
        parts.insert(1, signature(name, item.__init__))
    private_bases = [base for base in item.__bases__ if base.__name__ == "_Model"] * (name != "Mixture")
    for method in [method for owner in (item, *private_bases) for method in vars(owner)]:
        member = inspect.unwrap(getattr(item, method, None))
        if inspect.isfunction(member) and member.__doc__ and member.__module__ == item.__module__ and method[0] != "_":
            parts.append(f"{signature('.' + method, member)}: {prose(member)}")
    return "\n\n".join(parts)


def reference() -> str:
    parts, seen = ["# API reference\n\nWritten by `python scripts/write_reference.py` from the docstrings."], []
    for module in (jaxld, mixture, optax, sklearn, plot, datasets, theory, multifilter, polynomials):
        parts.append(f"## {module.__name__}\n\n{prose(module)}")
        own = [name for name, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", own):
            item = getattr(module, name)
            if callable(item) and name[0] != "_" and item not in seen:
                seen.append(item)
                parts.append(entry(name, item))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "docs" / "reference.md"
    path.write_text(reference(), encoding="utf-8")
