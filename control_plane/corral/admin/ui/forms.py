"""A submitted form's values, and its errors by field."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

from litestar.datastructures import UploadFile

from corral.admin.inputs import AnyRequest
from corral.domain.decoding import InvalidValue, convert
from corral.domain.errors import CorralError

T = TypeVar("T")

# Rewords msgspec's type errors for display beside a field.
_REWORDINGS = {
    r"`int( \| null)?`": "a whole number",
    r"`float( \| null)?`": "a number",
    r"`str`( of length)?": "text of length",
    r", got .*": "",
    r"Expected text of length matching regex .*": "It must not contain control characters",
    r">= (\d+)(\.0)?": r"of at least \1",
    r"<= (\d+)(\.0)?": r"of at most \1",
    r"> (\d+)(\.0)?": r"above \1",
    r"length of": "length",
}


@dataclass
class Form:
    values: dict[str, list[str]] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    #: An error that belongs to no one field.
    problem: str | None = None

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

    def lines(self, name: str) -> list[str]:
        return [line.strip() for line in self[name].split("\n") if line.strip()]

    def pairs(self, field: str) -> dict[str, str]:
        pairs = {}
        for line in self.lines(field):
            name, equals, value = (part.strip() for part in line.partition("="))
            if not (name and equals):
                self.errors[field] = f"{line[:100]!r} is not name=value"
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
                self.errors.setdefault(name, _field_message(error))

    def convert(self, required: Mapping[str, Any], fields: Mapping[str, Any], shape: type[T], **names: str) -> T:
        """Convert the valid fields, and record an error for each invalid one. `required` must be valid on its own."""
        valid = dict(required)
        for name, value in fields.items():
            with self.capture(name, **names):
                convert(valid | {name: value}, shape, from_text=True)
                valid[name] = value
        return convert(valid, shape, from_text=True)

    def confirm(self, warning: str | None) -> None:
        """With a warning, the form is valid only once its box `confirmed` is checked."""
        if warning:
            self.require("confirmed", f"{warning}. Check this box to continue.")

    def require(self, name: str, message: str) -> None:
        if not self[name].strip():
            self.errors[name] = message


def _field_message(error: CorralError) -> str:
    if not isinstance(error, InvalidValue) or re.search(r"\.\w", error.param or ""):
        return error.message
    message = error.problem
    for pattern, replacement in _REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message
