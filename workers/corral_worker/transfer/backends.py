"""Sources and receivers by back end name."""

from corral_worker.errors import StartupError
from corral_worker.transfer.base import Limits, Receiver, Source
from corral_worker.transfer.carrier import Carrier
from corral_worker.transfer.mooncake import MooncakeCarrier
from corral_worker.transfer.plain import PlainCarrier
from corral_worker.transfer.port import listen
from corral_worker.transfer.receiver import GrpcReceiver
from corral_worker.transfer.source import GrpcSource

BACKENDS = (PlainCarrier.name, MooncakeCarrier.name)
DEFAULT_LIMITS = Limits()


async def start_source(backend: str, host: str, port: int, limits: Limits = DEFAULT_LIMITS) -> Source:
    """Listen on the bootstrap port; 0 picks one. Raises `StartupError`."""
    host = host.strip("[]")
    carrier = _carrier(backend, host, limits)
    redeem = carrier.redeem if isinstance(carrier, PlainCarrier) else None
    source = GrpcSource(listen(host, port), carrier, redeem, limits)
    await source.start()
    return source


def create_receiver(backend: str, host: str, limits: Limits = DEFAULT_LIMITS) -> Receiver:
    """`host` is the one that this worker listens on. Raises `StartupError`."""
    return GrpcReceiver(_carrier(backend, host.strip("[]"), limits), limits)


def _carrier(backend: str, host: str, limits: Limits) -> Carrier:
    if backend == PlainCarrier.name:
        return PlainCarrier(limits)
    if backend == MooncakeCarrier.name:
        return MooncakeCarrier(host, limits)
    raise StartupError(f"there is no transfer back end {backend!r}: choose {' or '.join(BACKENDS)}")
