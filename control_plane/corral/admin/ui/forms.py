"""A submitted form's values, and its errors by field."""

import hashlib
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from litestar.datastructures import UploadFile

from corral.admin.inputs import AnyRequest
from corral.admin.ui import wording
from corral.domain.decoding import convert
from corral.domain.errors import CorralError
from corral.domain.numbers import whole_number

T = TypeVar("T")

# Between two labels on one line.
_LABEL_SEPARATOR = re.compile(r"[,;]\s*(?=[A-Za-z][\w./-]*\s*=)")


@dataclass
class Form:
    values: dict[str, list[str]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    #: An error that belongs to no one field.
    problem: str | None = None
    #: The harm that `confirm` asked about.
    warning: str | None = None

    @classmethod
    async def read(cls, request: AnyRequest) -> Self:
        form = cls()
        for name, value in (await request.form()).multi_items():
            if not isinstance(value, UploadFile):
                form.values.setdefault(name, []).append(str(value or "").replace("\r\n", "\n"))
            elif value.filename:
                form.files[name] = await value.read()
        return form

    @classmethod
    def of(cls, **values: object) -> Self:
        return cls({name: [str(value)] for name, value in values.items() if value is not None})

    def __getitem__(self, name: str) -> str:
        return self.values.get(name, [""])[0]

    @property
    def is_valid(self) -> bool:
        return not (self.errors or self.problem)

    @property
    def status(self) -> int:
        return 200 if self.is_valid else 400

    def filled(self, *names: str) -> dict[str, Any]:
        return {name: self[name].strip() for name in names if self[name].strip()}

    def whole_numbers(self, *names: str) -> dict[str, int]:
        """Those that are filled in, with or without separators between thousands."""
        numbers = {name: whole_number(text) for name, text in self.filled(*names).items()}
        for name in numbers:
            if numbers[name] is None:
                self.errors[name] = wording.with_example(name, "Expected a whole number")
        return {name: number for name, number in numbers.items() if number is not None}

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in self[name].split("\n") if line.strip()]

    def names(self, field: str, known: Container[str]) -> list[str]:
        """One on each line, or a list as people write them. A `known` name stays whole, even with a comma in it."""
        names: list[str] = []
        for line in self.lines(field):
            is_bracketed = line.startswith("[") and line.endswith("]")
            parts = re.split("[,;]", line[1:-1] if is_bracketed else line.removeprefix("- "))
            names += [line] if line in known else [part.strip().strip("\"'") for part in parts]
        return list(dict.fromkeys(filter(None, names)))

    def labels(self, known: Container[str] = ()) -> dict[str, str]:
        """A line may have several, unless it is a `known` one."""
        split = ([line] if line in known else _LABEL_SEPARATOR.split(line) for line in self.lines("labels"))
        return self.pairs("labels", [part for parts in split for part in parts])

    def pairs(self, field: str, lines: list[str] | None = None) -> dict[str, str]:
        pairs = {}
        for line in lines or self.lines(field):
            name, equals, value = (part.strip() for part in line.partition("="))
            if not (name and equals):
                self.errors[field] = f"{line[:100]!r} is not name=value, such as zone=b"
            elif name in pairs:
                self.errors[field] = f"{name!r} is given twice"
            pairs[name] = value
        return pairs

    @contextmanager
    def capture(self, default_field: str | None = None, **fields_by_param: str) -> Iterator[None]:
        """Record an error under the field that its `param` names, or else under `default_field`."""
        try:
            yield
        except CorralError as error:
            param = re.split(r"[.\[]", error.param or "")[0]
            name = fields_by_param.get(param) or (param if param in self.values else default_field)
            if name is None or error.status >= 500:
                self.problem = error.message
            else:
                self.errors.setdefault(name, wording.field_message(name, error))

    def convert(self, required: Mapping[str, Any], fields: Mapping[str, Any], shape: type[T], **names: str) -> T:
        """Convert the valid fields, and record an error for each invalid one. `required` must be valid on its own."""
        valid = dict(required)
        for name, value in fields.items():
            with self.capture(name, **names):
                convert(valid | {name: value}, shape, from_text=True)
                valid[name] = value
        return convert(valid, shape, from_text=True)

    def confirm(self, warning: str | None) -> None:
        """With a warning, the form is valid only if its box was checked under that same warning."""
        self.warning = warning
        if warning and self["warned"] not in ("", fingerprint(warning)):
            self.values.pop("confirmed", None)
        if warning:
            self.require("confirmed", "Check this box to continue.")

    def require(self, name: str, message: str) -> None:
        if not self[name].strip():
            self.errors[name] = message


def fingerprint(shown: object) -> str:
    """Sent back with a form, so that its action can be refused if what the page showed has changed."""
    return hashlib.sha256(repr(shown).encode()).hexdigest()[:16]
