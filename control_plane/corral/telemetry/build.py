"""Which Corral this is."""

import platform
from functools import cache
from importlib.metadata import version

from msgspec import Struct

from corral.telemetry.metrics import Metric, gauge


class BuildInfo(Struct, frozen=True):
    # Not `version`: gateways, Corral among them, take a server for vLLM if its /version has that field.
    corral_version: str
    python_version: str


@cache
def build_info() -> BuildInfo:
    return BuildInfo(version("corral"), platform.python_version())


def build_metric() -> Metric:
    info = build_info()
    series: dict[tuple[str, ...], float] = {(info.corral_version, info.python_version): 1}
    return gauge("corral_build_info", "Always 1.", ("version", "python_version"), series)
