"""What workers put in parcels, and how the receiver checks it. Unpacking raises `ValueError`."""

from array import array
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from corral_worker.raw import FLOAT_BYTES, RawTensor
from corral_worker.scheduler.request import Image, Request, Saved
from corral_worker.server.model import LoadedModel
from corral_worker.transfer.base import Parcel


def pack_embedding(model: LoadedModel, image: Image, embedding: RawTensor) -> Parcel:
    return Parcel(_embedding_header(model, image) | {"dtype": embedding.dtype}, [embedding.data])


def unpack_embedding(model: LoadedModel, image: Image, parcel: Parcel) -> RawTensor:
    """In the encoder's precision, which need not be this worker's."""
    _check(parcel, _embedding_header(model, image))
    assert model.config.vision
    (data,) = parcel.buffers
    shape = (len(image.offsets), model.config.vision.tile_tokens, model.config.hidden_size)
    return RawTensor(str(parcel.header.get("dtype")), shape, data)


def pack_kv(model: LoadedModel, request: Request, saved: Saved) -> Parcel:
    assert saved.kv and saved.final_state
    header = _kv_header(model, request) | {"cached_tokens": request.cached_tokens}
    return Parcel(header, [saved.kv.data, saved.final_state.data])


def unpack_kv(model: LoadedModel, request: Request, parcel: Parcel) -> tuple[Saved, int]:
    """Also returns the prefill worker's count of cached tokens."""
    _check(parcel, _kv_header(model, request))
    kv, state = parcel.buffers
    saved = Saved(
        len(request.prompt),
        RawTensor(model.dtype, _kv_shape(model, request), kv),
        RawTensor(model.dtype, (model.config.hidden_size,), state),
    )
    return saved, int(parcel.header.get("cached_tokens", 0))


def kv_bytes(model: LoadedModel, request: Request) -> int:
    layers, tokens, heads, head_size = _kv_shape(model, request)
    return layers * tokens * heads * head_size * FLOAT_BYTES[model.dtype]


def _kv_shape(model: LoadedModel, request: Request) -> tuple[int, int, int, int]:
    return model.config.layers, len(request.prompt), 2 * model.config.kv_heads, model.config.head_size


def _embedding_header(model: LoadedModel, image: Image) -> dict[str, Any]:
    return {"content": "embedding", "checkpoint": model.fingerprint, "image": image.hash.hex()}


def _kv_header(model: LoadedModel, request: Request) -> dict[str, Any]:
    prompt = array("I", request.prompt).tobytes() + b"".join(request.tile_names.values())
    return {
        "content": "kv",
        "checkpoint": model.fingerprint,
        "prompt": blake2b(prompt, digest_size=16).hexdigest(),
        "layout": f"{model.dtype} {list(_kv_shape(model, request))}",
    }


def _check(parcel: Parcel, expected: Mapping[str, Any]) -> None:
    for name, value in expected.items():
        if parcel.header.get(name) != value:
            raise ValueError(f"its {name} is {parcel.header.get(name)}, and this worker's is {value}")
