"""What a command has to say, gathered both as text and for `--json`."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any


class Status(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    NOT_CONVERGED = 3
    INTERRUPTED = 130
    PIPE_CLOSED = 141


@dataclass
class Output:
    """A command adds to it as it goes, so that a late failure does not lose a finished fit."""

    paragraphs: list[str] = field(default_factory=list)
    facts: dict[str, Any] = field(default_factory=dict)
    status: Status = Status.DONE

    def add(self, paragraph: str, /, **facts: Any) -> None:
        self.paragraphs += [paragraph] if paragraph else []
        self.facts |= facts
