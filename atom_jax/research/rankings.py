"""What `rank_plans` returns: its table, and its plot of latency against throughput."""

from typing import Any

from atom_jax.checks import import_extra
from atom_jax.display import text_table
from atom_jax.research import pictures
from atom_jax.research.plans import Plan, ms

_MOST_NAMED = 20  # strategies in the plot's legend


class Ranking(list[Plan]):
    """Plans from the most tokens a second to the fewest; those that do not fit come last."""

    @property
    def frontier(self) -> "Ranking":
        """The plans that fit, and that no other beats in both latency and throughput."""
        best, fitting = Ranking(), (plan for plan in self if plan.fits)
        for plan in sorted(fitting, key=lambda plan: (-plan.tokens_per_second, plan.step_seconds)):
            if not best or plan.step_seconds < best[-1].step_seconds:
                best.append(plan)
        return best

    def plot(self, ax: Any = None) -> Any:
        """Draw latency against throughput, with a line for each strategy over the batch sizes.

        Args:
            ax: The Matplotlib axes to draw on, which are returned. By default, a new figure's.

        Example:
            atom_jax.rank_plans(model, devices=4, batch=[1, 16, 256]).plot()
        """
        if not (frontier := self.frontier):
            raise ValueError("No plan fits, so there is nothing to draw. Try more devices.")
        if ax is None:
            pyplot = import_extra("matplotlib.pyplot", "plots")
            ax = pyplot.subplots(figsize=(10, 5.5), layout="constrained")[1]
        # The frontier's strategies come first, and then the others from the fastest.
        fitting = [plan for plan in self if plan.fits]
        leaders = {plan.strategy for plan in frontier}
        for index, name in enumerate(dict.fromkeys(p.strategy for p in (*frontier, *fitting))):
            plans = sorted((p for p in fitting if p.strategy == name), key=lambda p: p.job.batch)
            look: dict[str, Any] = {"color": f"C{index}", "marker": "os"[index // 10 % 2]}
            if name in leaders:
                look |= {"label": name, "linewidth": 1.8, "zorder": 3}
            elif index < _MOST_NAMED:
                look |= {"label": name, "alpha": 0.5}
            else:
                look = {"color": "0.8", "marker": ".", "linewidth": 0.8, "zorder": 1}
                look["label"] = "the slower ones" if index == _MOST_NAMED else None
            ax.plot(*_points(plans), markersize=4, **look)
        ax.plot(*_points(frontier), "ko--", lw=1, ms=10, mfc="none", label="frontier, with batch")
        for plan, *point in zip(frontier, *_points(frontier), strict=True):
            place = {"xytext": (-8, 4), "textcoords": "offset points", "ha": "right"}
            ax.annotate(f"{plan.job.batch:,}", point, fontsize=8, **place)
        ax.set(
            xscale="log", yscale="log", xlabel="predicted ms a step", ylabel="predicted tokens/s"
        )
        ax.margins(0.08)
        for axis in (ax.xaxis, ax.yaxis):
            axis.get_major_locator().set_params(subs=(1, 2, 5))
            axis.set_major_formatter("{x:,g}")
            axis.set_minor_formatter("")
        ax.set_title(self._caption.replace("; ", "\n"), fontsize=10, loc="left", parse_math=False)
        legend = ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)
        for name in legend.get_texts():
            name.set_parse_math(False)
        ax.spines[["top", "right"]].set_visible(False)
        return ax

    @property
    def _batches(self) -> list[int]:
        return sorted({plan.job.batch for plan in self})

    @property
    def _caption(self) -> str:
        job, batches = self[0].job, self._batches
        sizes = f"{batches[0]:,}" + f" to {batches[-1]:,}" * (len(batches) > 1)
        return f"{job.setting}; {job.work(sizes)}"

    def __repr__(self) -> str:
        if not self:
            return "No plans."
        is_sweep = len(self._batches) > 1
        rows = [
            {"strategy": plan.strategy}
            | ({"batch": f"{plan.job.batch:,}"} if is_sweep else {})
            | plan.memory_columns
            | {
                "predicted ms": ms(plan.step_seconds),
                "predicted tokens/s": f"{plan.tokens_per_second:,.0f}"
                if plan.fits
                else "does not fit",
            }
            for plan in self
        ]
        table = text_table(list(rows[0]), [list(row.values()) for row in rows], 1)
        return f"{self._caption}\n\n{table}"

    def _repr_html_(self) -> str:
        bars = [
            (
                plan.strategy + f", batch {plan.job.batch:,}" * (len(self._batches) > 1),
                [*plan.busy_seconds, max(plan.step_seconds - sum(plan.busy_seconds), 0)],
            )
            for plan in self
            if plan.fits
        ]
        return pictures.with_text(pictures.step_times(bars) if bars else "", repr(self))


def _points(plans: list[Plan]) -> tuple[list[float], list[float]]:
    return [plan.step_seconds * 1e3 for plan in plans], [plan.tokens_per_second for plan in plans]
