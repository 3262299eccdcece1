"""Tools for study: scoring, activations, the sharding planner, and simulated and recorded runs."""

from atom_jax.research.attribution import activation_gradients
from atom_jax.research.costs import CostModel
from atom_jax.research.hardware import CARDS, INTERCONNECTS, Card, Interconnect
from atom_jax.research.harvesting import harvest
from atom_jax.research.planner import plan, rank_plans
from atom_jax.research.plans import ShardingPlan
from atom_jax.research.rankings import Ranking
from atom_jax.research.recording import Recording, profile, record
from atom_jax.research.runs import Run
from atom_jax.research.simulation import simulate
from atom_jax.research.timing import Step
from atom_jax.research.traces import TraceRequest, read_trace
from atom_jax.training import Packed, Scores, pack, score, score_packed

__all__ = [
    "CARDS",
    "INTERCONNECTS",
    "Card",
    "CostModel",
    "Interconnect",
    "Packed",
    "Ranking",
    "Recording",
    "Run",
    "Scores",
    "ShardingPlan",
    "Step",
    "TraceRequest",
    "activation_gradients",
    "harvest",
    "pack",
    "plan",
    "profile",
    "rank_plans",
    "read_trace",
    "record",
    "score",
    "score_packed",
    "simulate",
]
