"""Each engine's command line, and how its replica is registered as a worker."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from corral.domain.address import Address
from corral.domain.deployment_specs import DeploymentSpec
from corral.domain.specs import NIXL, Role

#: For pods, which each have an address of their own.
USUAL_PORTS = {"corral": 50051, "vllm": 8000, "sglang": 30000, "llamacpp": 8080, "command": 8000}
USUAL_BOOTSTRAP_PORT = 8998
NIXL_HOST_VARIABLE = "VLLM_NIXL_SIDE_CHANNEL_HOST"

_PLACEHOLDER = re.compile(r"\{(host|port|bootstrap_port|model|role)\}")
_NIXL_CONFIG = f'{{"kv_connector": "{NIXL}", "kv_role": "kv_both"}}'


@dataclass(frozen=True)
class EngineCommand:
    spec: DeploymentSpec
    role: Role
    #: What it listens on.
    host: str
    port: int
    bootstrap_port: int

    def words(self, corral_worker: Sequence[str]) -> list[str]:
        """The operator's arguments come last, so that they override the preset's."""
        values = {name: str(getattr(self, name)) for name in ("host", "port", "bootstrap_port", "role")}
        values["model"] = self.spec.model or ""
        given = [_PLACEHOLDER.sub(lambda found: values[found[1]], word) for word in _given_words(self.spec, self.role)]
        return [*self._preset(corral_worker), *given]

    @property
    def variables(self) -> dict[str, str]:
        if self.uses_nixl:
            return {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(self.bootstrap_port)}
        return {} if self.spec.engine else {"PORT": str(self.port)}

    @property
    def uses_nixl(self) -> bool:
        return kv_connector(self.spec) == NIXL

    @property
    def registered_bootstrap_port(self) -> int | None:
        """None where the engine reports its own, or has none."""
        is_used = self.spec.engine == "sglang" or any(
            "{bootstrap_port}" in w for w in _given_words(self.spec, self.role)
        )
        return self.bootstrap_port if is_used and self.role in ("encode", "prefill") else None

    def _preset(self, corral_worker: Sequence[str]) -> list[str]:
        model, role, address = self.spec.model or "", self.role, ["--host", self.host, "--port", str(self.port)]
        sends = role in ("encode", "prefill")
        match self.spec.engine:
            case "corral":
                bootstrap = ["--bootstrap-port", str(self.bootstrap_port)] if sends else []
                return [*corral_worker, "--model", model, "--role", role, *address, *bootstrap]
            case "vllm":
                transfer = ["--kv-transfer-config", _NIXL_CONFIG] if self.uses_nixl else []
                return ["vllm", "serve", model, *address, *transfer]
            case "sglang":
                mode = [] if role == "regular" else ["--disaggregation-mode", role]
                bootstrap = ["--disaggregation-bootstrap-port", str(self.bootstrap_port)] if sends else []
                return ["python3", "-m", "sglang.launch_server", "--model-path", model, *address, *mode, *bootstrap]
            case "llamacpp":
                source = "--model" if model.lower().endswith(".gguf") or model.startswith(("/", ".")) else "--hf-repo"
                return ["llama-server", source, model, "--alias", model, *address]
        return []


def url_of(engine_kind: str, host: str, port: int) -> str:
    """A command's protocol is left for registration to find."""
    return Address(None if engine_kind == "command" else "grpc" if engine_kind == "corral" else "http", host, port).url


def kv_connector(spec: DeploymentSpec) -> str | None:
    """vLLM's HTTP server does not report it."""
    return NIXL if spec.engine == "vllm" and spec.roles else None


def fixed_port(spec: DeploymentSpec, role: Role) -> int | None:
    """The one that the operator's own `--port` gives, which the engine will take whatever Corral chooses."""
    words = [part for word in _given_words(spec, role) for part in word.split("=", 1)]
    ports = [value for flag, value in pairwise(words) if flag == "--port" and re.fullmatch(r"[0-9]{1,9}", value)]
    return int(ports[-1]) if ports else None


def _given_words(spec: DeploymentSpec, role: Role) -> tuple[str, ...]:
    return spec.command + spec.by_role[role].args
