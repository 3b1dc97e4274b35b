"""Following a hidden field through RENAMEs, and joining a stream's transforms with its source's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tapgate.core.settings import Kind, StreamSettings, Transform
from tapgate.schema.field_names import FieldSet, is_glob, is_within, normalised
from tapgate.transforms.masks import rule_fingerprint


def joined(of_source: Sequence[Transform], of_stream: Sequence[Transform]) -> tuple[Transform, ...]:
    """Return the source's transforms and then the stream's, so that each field is masked once.

    A stream's own mask takes the place of the source's on that field, unless it has a `when`.
    """
    # Those that `_with_aliases` adds are added anew. Any others are from a join with a glob's transforms.
    added = list(_with_aliases([transform for transform in of_source if not transform.is_alias]))
    shared = [transform for transform in of_source if not (transform.is_alias and transform in added)]
    kept: list[Transform] = []
    for place, transform in enumerate(shared):
        if not transform.hides:
            kept += [] if transform in of_stream else [transform]
            continue
        names = later_names(transform.field, [step for step in shared[place + 1 :] if step not in of_stream])
        if _is_hidden_by(of_stream, names, transform):
            continue
        kept.append(transform)
        # A field that the stream renames to a masked name is masked too. A DROP may be there to free its name.
        renames = of_stream if transform.is_mask else [step for step in shared[:place] if step in of_stream]
        for old in sorted({old for name in names for old in earlier_names(name, renames)}):
            if normalised(old) not in map(normalised, names) and not _is_hidden_by(of_stream, {old}, transform):
                kept.append(replace(transform, field=old, is_alias=True))
    return tuple(_with_aliases([*kept, *of_stream]))


def names_to_meet(settings: StreamSettings) -> dict[str, set[str]]:
    """Return each hidden field that the source should have, with the names under which it may arrive."""
    steps, found = settings.transforms, {}
    hidden = [(step.field, steps[:place]) for place, step in enumerate(steps) if step.hides and not step.is_alias]
    hidden += [(pattern, steps) for pattern in settings.exclude if not is_glob(pattern)]
    for field, earlier in hidden:
        names = earlier_names(field, earlier)
        if not any(step.kind is Kind.SET and is_within(name, step.field) for step in earlier for name in names):
            found[field] = names
    return found


def later_names(field: str, later: Sequence[Transform]) -> set[str]:
    """Return the field's name, and those that these transforms give it."""
    names = {field}
    for step in later:
        if step.kind is Kind.RENAME:
            names |= {_moved(name, step.field, step.new_field) for name in names if is_within(name, step.field)}
    return names


def earlier_names(field: str, earlier: Sequence[Transform]) -> set[str]:
    """Return the names under which the field's values may have arrived."""
    names = {field}
    for step in reversed(earlier):
        if step.kind is Kind.RENAME:
            before = {_moved(name, step.new_field, step.field) for name in names if is_within(name, step.new_field)}
            names = before | {name for name in names if step.when or not is_within(name, step.field)}
    return names


def _moved(name: str, old: str, new: str) -> str:
    rest = name[len(old) :] if name.startswith(old) else normalised(name)[len(normalised(old)) :]
    return new + rest


def _is_hidden_by(transforms: Sequence[Transform], names: set[str], like: Transform) -> bool:
    wanted = set(map(normalised, names))
    return any(
        not wanted.isdisjoint(map(normalised, earlier_names(transform.field, transforms[:place])))
        for place, transform in enumerate(transforms)
        if transform.hides and (not transform.when or transform == like)
    )


def _with_aliases(transforms: Sequence[Transform]) -> Iterator[Transform]:
    """RENAME takes one spelling only, so a mask after it must also catch the old name in any other."""
    for place, transform in enumerate(transforms):
        yield transform
        if transform.hides and not transform.is_alias:
            earlier = transforms[:place]
            taken = {normalised(transform.field), *(normalised(step.new_field) for step in earlier)}
            for name in sorted(earlier_names(transform.field, earlier)):
                if normalised(name) not in taken:
                    yield replace(transform, field=name, is_alias=True)


# A stream's masks and exclusions by field, which is how the destination remembers them.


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
