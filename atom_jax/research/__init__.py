"""Tools for studying a model's deployment: the sharding planner."""

from atom_jax.research.hardware import CARDS, INTERCONNECTS, Card, Interconnect
from atom_jax.research.planner import plan, rank_plans
from atom_jax.research.plans import Ranking, ShardingPlan
from atom_jax.research.scoring import Packed, Scores, pack, score, score_packed

__all__ = [
    "CARDS",
    "INTERCONNECTS",
    "Card",
    "Interconnect",
    "Packed",
    "Ranking",
    "Scores",
    "ShardingPlan",
    "pack",
    "plan",
    "rank_plans",
    "score",
    "score_packed",
]
