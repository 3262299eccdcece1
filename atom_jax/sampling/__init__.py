"""Logits to tokens and logprobs, on the device.

Each stage is a jitted function of its own, and a step launches only those that its rows ask for:

    history.adjust -> draw.draw -> history.count -> draw.logprobs
"""
