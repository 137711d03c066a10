"""Names for a linear model's states, and for what groups of them add to the outputs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from statefit.errors import ModelError


@dataclass(frozen=True)
class StateNames:
    states: tuple[str, ...]
    """One for each state. Those with the same name form a vector; "" is none."""
    effects: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The states whose share of C x has this name."""

    @classmethod
    def of(cls, names: Sequence[str] | None, n: int) -> "StateNames | None":
        if names is None:
            return None
        listed = [names] if isinstance(names, str) else list(names)
        if len(listed) != n or not all(isinstance(name, str) for name in listed):
            raise ModelError(f"states must be {n} names, one for each state, not {names!r}")
        return cls(tuple(listed))

    def numbers(self, name: str) -> list[int]:
        return [i for i, own in enumerate(self.states) if name and own == name]

    @property
    def known(self) -> list[str]:
        return [name for name in dict.fromkeys([*self.states, *self.effects]) if name]

    @property
    def labels(self) -> tuple[str, ...]:
        """A different one for each state."""
        owners = {i: name for name, numbers in self.effects.items() for i in numbers}
        names = [name or owners.get(i, f"x{i + 1}") for i, name in enumerate(self.states)]
        counts, seen, labels = Counter(names), Counter[str](), []
        for name in names:
            labels.append(f"{name}[{seen[name]}]" if counts[name] > 1 else name)
            seen[name] += 1
        return tuple(labels)
