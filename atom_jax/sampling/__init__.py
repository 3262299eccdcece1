"""Logits to tokens and logprobs, on the device. A step runs only the stages that its rows ask for:

draw.constrain -> penalties.adjust -> draw.draw -> penalties.count -> draw.logprobs
"""
