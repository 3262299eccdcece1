"""Logits to tokens and logprobs, on the device.

Each stage is a jitted function of its own, and a step launches only those that its rows ask for:

    history.adjust -> filters.keep_top_k -> filters.keep_top_p -> draw.draw -> draw.logprobs
"""
