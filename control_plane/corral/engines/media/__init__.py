"""Images as each gRPC protocol carries them."""

from corral.engines.media.forms import sglang_inputs, tokenspeed_inputs, vllm_inputs
from corral.engines.media.packer import Packer
from corral.engines.media.shared import remove_orphans

__all__ = ["Packer", "remove_orphans", "sglang_inputs", "tokenspeed_inputs", "vllm_inputs"]
