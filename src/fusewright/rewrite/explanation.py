"""What the rules did, and what they almost did, as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Firing:
    """One replacement. `node` labels the match's root, and `origins` name the source nodes of the whole match."""

    rule: str
    node: str
    origins: tuple[str, ...]
    matched: tuple[str, ...]
    """The ops of the match."""
    built: tuple[str, ...]
    """The ops of the replacement."""

    def __str__(self) -> str:
        return f"fired at {self.node}: {', '.join(self.matched)} -> {', '.join(self.built) or 'an existing value'}"


@dataclass(frozen=True)
class NearMiss:
    """A place where a rule would have fired but for `reason`, which is about `node`."""

    rule: str
    node: str
    origins: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return f"missed at {self.node}: {self.reason}"


@dataclass
class Explanation:
    """Pass an empty one to `rewrite` or `optimize` to have it filled. `dataclasses.asdict` makes it fit for JSON."""

    firings: list[Firing] = field(default_factory=list)
    near_misses: list[NearMiss] = field(default_factory=list)

    @property
    def counts(self) -> Counter[str]:
        """How often each rule fired."""
        return Counter(firing.rule for firing in self.firings)

    def about(self, rule: str) -> Explanation:
        return Explanation(
            [firing for firing in self.firings if firing.rule == rule],
            [miss for miss in self.near_misses if miss.rule == rule],
        )

    def __str__(self) -> str:
        lines: dict[str, list[str]] = {}
        events: list[Firing | NearMiss] = [*self.firings, *self.near_misses]
        for event in events:
            lines.setdefault(event.rule, [event.rule]).append(f"  {event}")
        return "\n".join(line for group in lines.values() for line in group)
