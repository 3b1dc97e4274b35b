"""An XSD and the local files that it imports: read by xmlschema for its structure, compiled by lxml for speed."""

import copy
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import xmlschema
from lxml import etree  # type: ignore[import-untyped]

from tapgate.core.errors import ConfigError
from tapgate.formats.xml.parser import Element, plain, refusal, safe_parser
from tapgate.schema.xsd.from_xsd import children
from tapgate.schema.xsd.scalars import XS

_XML = "http://www.w3.org/XML/1998/namespace"
_XML_XSD = Path(xmlschema.__file__).parent / "schemas" / "XML" / "xml.xsd"
_HOLDER = "tapgate.record"
_UNRESOLVED = ("unknown", "missing", "not found")
_ANYTHING = """<complexType xmlns="http://www.w3.org/2001/XMLSchema" mixed="true">
<sequence><any processContents="skip" minOccurs="0" maxOccurs="unbounded"/></sequence>
<anyAttribute processContents="skip"/></complexType>"""


class RootNeeded(ConfigError):
    pass


class Xsd:
    """Every method raises `ConfigError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._documents: dict[Path, Element] = {}
        self._read(path.resolve())
        try:
            with warnings.catch_warnings(action="ignore"):
                # Lax, as many published schemas bend a rule that has no bearing on their fields.
                self._schema = xmlschema.XMLSchema10(str(path.resolve()), validation="lax", allow="local")
        except (xmlschema.XMLSchemaException, SyntaxError, RecursionError) as error:
            raise self._invalid(getattr(error, "message", str(error))) from None
        flaws = [str(error.message) for error in self._schema.maps.all_errors]
        if unresolved := [flaw for flaw in flaws if any(word in flaw for word in _UNRESOLVED)]:
            raise self._invalid(unresolved[0])

    def root(self, name: str | None) -> Any:
        """Find the root by name, or else as the only top-level element that no other one holds."""
        known = [item for item in self._schema.maps.elements.values() if not item.name.startswith(XS)]
        own = [item for item in known if item.target_namespace == self._schema.target_namespace and not item.abstract]
        if name is None:
            used = {node.get("ref", "").rpartition(":")[2] for it in self._documents.values() for node in it.iter()}
            free = [item for item in own if item.local_name not in used and not item.substitution_group]
            if len(found := free or own) == 1:
                return found[0]
        elif found := [item for item in (*own, *known) if name in (item.name, item.local_name) and not item.abstract]:
            return found[0]
        problem = f"has no top-level element `{name}` that a document can start with" if name else "has no single root"
        choices = _listed([item.local_name for item in own])
        refused = ConfigError if name else RootNeeded
        raise refused(f"{self.path} {problem}. Name the root (`--root`, or first in the record path): {choices}.")

    def has_root(self, name: str) -> bool:
        return any(item.local_name == name for item in self._schema.maps.elements.values())

    def descend(self, element: Any, steps: Sequence[str]) -> list[Any]:
        """List the declarations from `element` down to the last step."""
        way = [element]
        for step in steps:
            held = {it.element.local_name: it.element for tag, it in children(way[-1].type).items() if tag != "*"}
            if step not in held:
                raise ConfigError(
                    f"{self.path}: `{way[-1].local_name}` holds no element `{step}`. "
                    f"Correct the record path; it holds {_listed(list(held))}."
                )
            way.append(held[step])
        return way

    def way_to(self, top: Any, name: str) -> list[Any] | None:
        """List the declarations from `top` down to the only place for an element, if it has one."""
        known: dict[int, list[list[Any]]] = {}

        def ways(element: Any) -> list[list[Any]]:
            if element.local_name == name:
                return [[element]]
            if (key := id(element.type)) not in known:
                known[key] = []
                held = [child.element for tag, child in children(element.type).items() if tag != "*"]
                known[key] = [way for child in held for way in ways(child)][:2]
            return [[element, *way] for way in known[key]]

        if len(found := ways(top)) > 1:
            places = " and ".join("/".join(step.local_name for step in way) for way in found)
            raise ConfigError(f"{self.path} has `{name}` in several places, such as {places}. Give a record path.")
        return found[0] if found else None

    def validator(self) -> Any:
        return self._compiled(self._documents)

    def record_validator(self, declared: Any) -> Callable[[Element], Any]:
        """Build a check of one element against a declaration that may be local. It gives libxml2's first error."""
        documents = copy.deepcopy(self._documents)
        found = self._declaration(documents, declared)
        schema = found.getroottree().getroot()
        # Only a top-level element can be validated, so one is added to hold a copy of the declaration.
        holder = etree.SubElement(schema, f"{XS}element", name=_HOLDER, nsmap=found.nsmap)
        sequence = etree.SubElement(etree.SubElement(holder, f"{XS}complexType"), f"{XS}sequence")
        inner = etree.SubElement(sequence, found.tag, {k: v for k, v in found.attrib.items() if "Occurs" not in k})
        inner.extend(copy.deepcopy(list(found)))
        for node in inner.iter():
            node.attrib.pop("id", None)
        _drop_identities(inner)
        compiled = self._compiled(documents)
        tag = etree.QName(declared.schema.target_namespace or None, _HOLDER)

        def first_error(element: Element) -> Any:
            held = etree.Element(tag, nsmap=element.nsmap)
            held.append(copy.copy(element))
            return None if compiled.validate(held) else compiled.error_log[0]

        return first_error

    def outline_validator(self, declared: Any) -> Any:
        """Build a check of all but what is inside the elements of this declaration."""
        documents = copy.deepcopy(self._documents)
        found = self._declaration(documents, declared.ref if declared.ref is not None else declared)
        for attribute in ("type", "default", "fixed", "substitutionGroup"):
            found.attrib.pop(attribute, None)
        found[:] = [etree.fromstring(_ANYTHING)]
        for document in documents.values():
            _drop_identities(document)
        return self._compiled(documents)

    def _declaration(self, documents: dict[Path, Element], declared: Any) -> Element:
        position = list(declared.schema.root.iter(f"{XS}element")).index(declared.elem)
        document = documents[Path(unquote(urlsplit(declared.schema.url).path)).resolve()]
        return list(document.iter(f"{XS}element"))[position]

    def _compiled(self, documents: dict[Path, Element]) -> Any:
        texts = {self._address(path): etree.tostring(document) for path, document in documents.items()}
        address = self._address(self.path.resolve())
        try:
            return etree.XMLSchema(etree.fromstring(texts[address], safe_parser(texts), base_url=address))
        except etree.XMLSchemaParseError as error:
            raise self._invalid(plain(error.error_log[0].message if error.error_log else str(error))) from None

    def _address(self, path: Path) -> str:
        return f"tapgate:/{list(self._documents).index(path)}.xsd"

    def _read(self, path: Path) -> None:
        try:
            document = self._documents[path] = etree.fromstring(path.read_bytes(), safe_parser())
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}. Correct the path of this XSD.") from None
        except etree.XMLSyntaxError as error:
            raise ConfigError(f"{path}, {refusal(error)}.") from None
        if document.tag != f"{XS}schema":
            raise ConfigError(f"{path} is XML but not an XSD. Give the schema, whose root is xs:schema.")
        for link in document.iterchildren(f"{XS}import", f"{XS}include", f"{XS}redefine"):
            location = link.get("schemaLocation", "").strip()
            url = urlsplit(location.replace("\\", "/"))
            if link.get("namespace") == _XML:
                target = _XML_XSD
            elif url.netloc or url.scheme not in ("", "file"):
                raise ConfigError(
                    f"{path}, line {link.sourceline}: {location} is never fetched. "
                    "Save that schema beside this one, and put its file name in `schemaLocation`."
                )
            elif location:
                target = path.parent / unquote(url.path)
            else:
                continue
            if (target := target.resolve()) not in self._documents:
                self._read(target)
            link.set("schemaLocation", self._address(target))

    def _invalid(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.path} is not a valid XSD 1.0: {cause.rstrip('.')}. Correct the schema.")


def _drop_identities(element: Element) -> None:
    etree.strip_elements(element, f"{XS}key", f"{XS}keyref", f"{XS}unique")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:20]) + (", …" if len(names) > 20 else "") or "none"
