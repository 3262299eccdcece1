"""A router's choice: each token's likeliest experts, and their shares."""

from atom_jax.kernels.routing.op import ROUTING, choose_experts
from atom_jax.kernels.routing.xla import Chosen, Routes, Scores, shares_of, top_k

__all__ = ["ROUTING", "Chosen", "Routes", "Scores", "choose_experts", "shares_of", "top_k"]
