"""The fields for a key's priority, weight and limits, which the forms for a new key and for an edit share."""

import msgspec
from msgspec.structs import asdict

from corral.admin.ui.forms import Form
from corral.domain.decoding import Input, decode
from corral.domain.keys import NO_LIMITS, PRIORITY_CLASSES, Key, KeyPatch, Limits, LimitsPatch, PriorityClass, Weight
from corral.domain.numbers import ungrouped

LIMIT_LABELS = {
    "requests_per_minute": "Requests a minute",
    "tokens_per_minute": "Tokens a minute",
    "max_concurrent": "Requests at once",
    "tokens_per_month": "Tokens a month",
}
#: What parts/key_limits.html needs.
TEMPLATE_VALUES = {"priorities": PRIORITY_CLASSES, "limit_labels": LIMIT_LABELS}


class KeySettings(Input, frozen=True):
    priority: PriorityClass = "standard"
    weight: Weight = 1.0
    limits: Limits = NO_LIMITS


def of(key: Key) -> Form:
    limits = {name: f"{value:,}" for name, value in asdict(key.limits).items() if value}
    seen = msgspec.json.encode(KeySettings(key.priority, key.weight, key.limits)).decode()
    return Form.of(priority=key.priority, weight=f"{key.weight:,}".removesuffix(".0"), seen=seen, **limits)


def read(form: Form) -> KeySettings:
    limits = form.convert({}, form.whole_numbers(*LIMIT_LABELS), Limits)
    fields = {name: ungrouped(text) for name, text in form.filled("priority", "weight").items()}
    return form.convert({"limits": asdict(limits)}, fields, KeySettings)


def read_edits(form: Form) -> KeyPatch:
    """Only what differs from what the form showed, so that others' changes to other fields stay."""
    seen, wanted = decode(form["seen"].encode(), KeySettings), read(form)
    limits = {name: value for name, value in asdict(wanted.limits).items() if value != getattr(seen.limits, name)}
    return KeyPatch(
        priority=None if wanted.priority == seen.priority else wanted.priority,
        weight=None if wanted.weight == seen.weight else wanted.weight,
        limits=LimitsPatch(**limits),
    )


def first_limit(form: Form) -> str:
    """The field that shows an error about the limits as a whole."""
    return next(iter(form.filled(*LIMIT_LABELS) or LIMIT_LABELS))
