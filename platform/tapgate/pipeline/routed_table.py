"""A table that routes lead to, during a run."""

from dataclasses import dataclass, field

from tapgate.contracts.shape import Shape, StreamPlan
from tapgate.core.errors import ConfigError
from tapgate.core.stored import Table

_COMMON_SETTINGS = ("deletes", "nesting", "partition_by", "cluster_by")


@dataclass(eq=False)
class RoutedTable:
    name: str
    stored: Table | None
    rebuild: bool  # the run refreshes every stream in it
    shapes: list[Shape] = field(default_factory=list)
    sealed: Table | None = None  # as the stream that was sealed last saw it
    keyed_from: int | None = None

    def admit(self, plan: StreamPlan) -> None:
        for other in (shape.plan for shape in self.shapes[:1]):
            differing = [
                name for name in _COMMON_SETTINGS if getattr(plan.settings, name) != getattr(other.settings, name)
            ]
            differing += ["write"] * ((plan.settings.write == "append") != (other.settings.write == "append"))
            if differing:
                raise ConfigError(
                    f"The streams {other.id!r} and {plan.id!r} are routed to the table {self.name}, but differ in "
                    f"`{differing[0]}`. Set it alike for both, or route one elsewhere."
                )
