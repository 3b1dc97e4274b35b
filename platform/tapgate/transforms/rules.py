"""A stream's masks and exclusions by field, which is how the destination remembers them."""

from collections import defaultdict
from dataclasses import dataclass, replace

from tapgate.core.settings import Kind, StreamSettings, Transform
from tapgate.schema.field_names import FieldSet, is_glob, normalised
from tapgate.transforms.lineage import later_names
from tapgate.transforms.masks import rule_fingerprint


@dataclass(frozen=True)
class FieldRule:
    """How one field, or all that one glob matches, is hidden."""

    field: str  # as the settings spell it
    masks: tuple[Transform, ...] = ()  # one for each name that the field may be stored under
    exclude: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        own = [mask for mask in self.masks if normalised(mask.field) == normalised(self.field)]
        return rule_fingerprint([Transform(self.field, Kind.DROP)] if self.exclude else own)

    @property
    def stored_fields(self) -> FieldSet:
        return FieldSet(self.exclude, (mask.field for mask in self.masks))


def rules_of(settings: StreamSettings) -> dict[str, FieldRule]:
    """Return them by normalised field, or by glob."""
    masks: dict[str, list[Transform]] = defaultdict(list)
    for place, transform in enumerate(settings.transforms):
        if transform.hides:
            names = later_names(transform.field, settings.transforms[place + 1 :])
            distinct = {normalised(name): name for name in (transform.field, *sorted(names), transform.field)}
            masks[normalised(transform.field)] += (replace(transform, field=name) for name in distinct.values())
    rules = {key: FieldRule(own[0].field, tuple(own)) for key, own in masks.items()}
    for pattern in settings.exclude:
        key = pattern if is_glob(pattern) else normalised(pattern)
        rules[key] = FieldRule(pattern, tuple(masks.get(key, ())), (pattern,))
    return rules
