"""What the benchmark adds to vLLM's worker, through `worker_extension_cls`."""

from typing import Any


class RandomWeights:
    """Brings vLLM's random weights closer to ours."""

    def spread_routing(self: Any) -> None:
        """Let tokens choose different experts, as they do with trained weights.

        vLLM draws all weights tiny. A router's bias then outweighs its logits, and a whole batch
        reads the same few experts.
        """
        import torch

        with torch.inference_mode():
            for name, weight in self.get_model().named_parameters():
                if "bias" in name:
                    weight.zero_()
                elif "norm" in name:
                    weight.fill_(1)
                elif "embed" in name:
                    weight.normal_()
