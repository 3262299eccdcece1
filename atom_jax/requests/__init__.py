"""What a caller asks for: `SamplingParams`, and the `Request` that the scheduler holds."""

from atom_jax.requests.beam_search_params import BeamSearchParams
from atom_jax.requests.pooling_params import PoolingParams
from atom_jax.requests.request import LoRARequest, Request, RequestAdapter
from atom_jax.requests.sampling_params import RequestOutputKind, SamplingParams
from atom_jax.requests.structured_outputs import (
    GuidedDecodingParams,
    GuidedDecodingRequest,
    StructuredOutputsParams,
)

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "GuidedDecodingRequest",
    "LoRARequest",
    "PoolingParams",
    "Request",
    "RequestAdapter",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]
