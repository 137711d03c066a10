"""Print what an emulated system needs, pinned to the versions that are installed here."""

import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
for name in [*(Requirement(line).name for line in project["dependencies"]), "pytest"]:
    print(f"{name}=={version(name)}")
