"""A table that routes lead to, during a run."""

from dataclasses import dataclass, field

from tapgate.contracts.shape import StreamPlan, TableOwner
from tapgate.core.errors import ConfigError
from tapgate.core.stored import Table

_COMMON_SETTINGS = ("deletes", "nesting", "partition_by", "cluster_by")


@dataclass(eq=False)
class RoutedTable:
    name: str
    stored: Table | None
    rebuild: bool  # the run refreshes every stream in it
    owner: TableOwner = field(default_factory=TableOwner)
    sealed: Table | None = None  # as the stream that was sealed last saw it
    keyed_from: int | None = None

    def admit(self, plan: StreamPlan) -> None:
        for other in self.owner.streams[:1]:
            differing = [
                name for name in _COMMON_SETTINGS if getattr(plan.settings, name) != getattr(other.settings, name)
            ]
            if (plan.settings.write == "append") != (other.settings.write == "append"):
                differing.append("write")
            if differing:
                raise ConfigError(
                    f"The streams {other.id!r} and {plan.id!r} are routed to the table {self.name}, but differ in "
                    f"`{differing[0]}`. Set it alike for both, or route one elsewhere."
                )
