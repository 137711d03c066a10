"""Write docs/api.md from the export list and the docstrings: `python docs/make_api.py`."""

import ast
import inspect
import textwrap
from itertools import pairwise
from pathlib import Path

import statefit as sf

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "data": "Data",
    "io": "Files and other libraries",
    "models": "Models, parameters and distributions",
    "fitting": "Estimation",
    "states": "Filtering, prediction and simulation",
    "analysis": "Validation and uncertainty",
    "report": "Plots and the report",
    "errors": "Errors",
}
HEAD = """# API reference

Every public name, after `import statefit as sf`. `python docs/make_api.py` generates this page
from the docstrings.
"""


def public():
    """Each exported object by name; a module stands for its own exports."""
    for name in sorted(sf.__all__, key=str.lower):
        value = getattr(sf, name)
        if inspect.ismodule(value):
            yield from ((f"{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield name, value


def call(name, function):
    parameters = [
        one.replace(annotation=one.empty)
        for one in inspect.signature(function).parameters.values()
        if one.name not in ("self", "cls")
    ]
    return f"{name}{inspect.Signature(parameters)}"


def prose(value):
    """A docstring as Markdown. Paragraphs that are laid out in columns stay so."""
    text = inspect.cleandoc(value.__doc__ or "")
    if text.startswith(f"{value.__name__}("):  # what a dataclass has in place of one
        return []
    parts = filter(None, text.split("\n\n"))
    return [f"```text\n{textwrap.dedent(part)}\n```" if "  " in part else part for part in parts]


def members(kind):
    """The public fields, properties and methods of a class and its bases, with what they mean."""
    found = {}
    for base in reversed([one for one in kind.__mro__ if one.__module__.startswith("statefit")]):
        body = ast.parse(inspect.getsource(base)).body[0].body
        for node, after in pairwise([*body, None]):
            if isinstance(node, ast.AnnAssign):
                text = after.value.value if isinstance(after, ast.Expr) else ""
                found[node.target.id] = node.target.id, text
            elif isinstance(node, ast.FunctionDef):
                member = getattr(base, node.name)
                label = call(node.name, member) if callable(member) else node.name
                found[node.name] = label, ast.get_docstring(node) or ""
    return [one for name, one in found.items() if not name.startswith("_")]


def entry(name, value):
    is_class, parts = inspect.isclass(value), [f"### {name}"]
    fields = members(value) if is_class else []
    home = value.__module__.split(".")
    # Results are read and never built; distributions and methods are built and never read.
    result = is_class and (home[1] in ("analysis", "fitting") or home[-1] == "results")
    if not result and home[1] != "errors":
        lines = textwrap.wrap(call(f"sf.{name}", value), 96, subsequent_indent="    ")
        parts.append("```text\n" + "\n".join(lines) + "\n```")
    parts += prose(value)
    if result or (is_class and home[-1] in ("records", "linear", "greybox", "nonlinear")):
        rows = [(label, " ".join(text.split("\n\n")[0].split())) for label, text in fields]
        listed = [f"- `{label}`: {text}" for label, text in rows if text]
        bare = ", ".join(f"`{label}`" for label, text in rows if not text)
        parts.append("\n".join([f"- {bare}"] * bool(bare) + listed))
    return "\n\n".join(filter(None, parts))


def reference():
    groups = {package: [] for package in SECTIONS}
    for name, value in public():
        groups[value.__module__.split(".")[1]].append((name, value))
    parts = [HEAD.strip()]
    for package, items in groups.items():
        links = (f"[{name}](#{name.lower().replace('.', '')})" for name, _ in items)
        parts += [f"## {SECTIONS[package]}", ", ".join(links), *(entry(*item) for item in items)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
