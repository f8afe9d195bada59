"""Options whose value is a whole number that can also be unset."""

from typing import Any, Literal

import click

from corral.domain.numbers import whole_number

Limit = int | Literal["none"]


class LimitType(click.ParamType[Limit]):
    """Takes 200000, 200,000 or 200_000, or `none`."""

    name = "N|none"

    def get_metavar(self, param: click.Parameter, ctx: click.Context | None = None) -> str:
        return self.name

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Limit:
        if str(value).strip().lower() == "none":
            return "none"
        if (number := whole_number(str(value))) is None:
            self.fail(f"{value!r} is not a whole number, such as 600 or 200,000, or the word none", param, ctx)
        return number


def given_limits(**options: Limit | None) -> dict[str, int | None]:
    """As the API takes them: `none` becomes null, and an option that was not given is left out."""
    return {name: None if value == "none" else value for name, value in options.items() if value is not None}
