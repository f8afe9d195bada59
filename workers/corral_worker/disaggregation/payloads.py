"""Packs embeddings and KV into payloads. Unpacking raises `ValueError` if one is of another prompt or model."""

from array import array
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from corral_worker.disaggregation.base import Payload
from corral_worker.engine.model import LoadedModel
from corral_worker.engine.request import HostKV, Image, Request
from corral_worker.raw import FLOAT_BYTES, RawTensor


def pack_embedding(model: LoadedModel, image: Image, embedding: RawTensor) -> Payload:
    return Payload(_embedding_header(model, image) | {"dtype": embedding.dtype}, [embedding.data])


def unpack_embedding(model: LoadedModel, image: Image, payload: Payload) -> RawTensor:
    """The result has the encode worker's dtype, which may differ from this worker's."""
    _check_header(payload, _embedding_header(model, image))
    assert model.config.vision
    (data,) = payload.buffers
    shape = (len(image.offsets), model.config.vision.tile_tokens, model.config.hidden_size)
    return RawTensor(str(payload.header.get("dtype")), shape, data)


def pack_kv(model: LoadedModel, request: Request, host_kv: HostKV) -> Payload:
    assert host_kv.kv and host_kv.hidden_state
    header = _kv_header(model, request) | {"cached_tokens": request.cached_tokens}
    return Payload(header, [host_kv.kv.data, host_kv.hidden_state.data])


def unpack_kv(model: LoadedModel, request: Request, payload: Payload) -> tuple[HostKV, int]:
    """Also returns the prefill worker's count of cached tokens."""
    _check_header(payload, _kv_header(model, request))
    kv, state = payload.buffers
    host_kv = HostKV(
        len(request.prompt),
        RawTensor(model.dtype, _kv_shape(model, request), kv),
        RawTensor(model.dtype, (model.config.hidden_size,), state),
    )
    return host_kv, int(payload.header.get("cached_tokens", 0))


def kv_bytes(model: LoadedModel, request: Request) -> int:
    layers, tokens, heads, head_size = _kv_shape(model, request)
    return layers * tokens * heads * head_size * FLOAT_BYTES[model.dtype]


def _kv_shape(model: LoadedModel, request: Request) -> tuple[int, int, int, int]:
    return model.config.layers, len(request.prompt), 2 * model.config.kv_heads, model.config.head_size


def _embedding_header(model: LoadedModel, image: Image) -> dict[str, Any]:
    return {"content": "embedding", "checkpoint": model.fingerprint, "image": image.hash.hex()}


def _kv_header(model: LoadedModel, request: Request) -> dict[str, Any]:
    prompt = array("I", request.prompt).tobytes() + b"".join(request.tile_keys.values())
    return {
        "content": "kv",
        "checkpoint": model.fingerprint,
        "prompt": blake2b(prompt, digest_size=16).hexdigest(),
        "layout": f"{model.dtype} {list(_kv_shape(model, request))}",
    }


def _check_header(payload: Payload, expected: Mapping[str, Any]) -> None:
    for name, value in expected.items():
        if payload.header.get(name) != value:
            raise ValueError(f"its {name} is {payload.header.get(name)}, and this worker's is {value}")
