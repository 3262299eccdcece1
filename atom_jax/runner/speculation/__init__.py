"""Speculative decoding on the device: proposers, and the step that drafts, verifies and accepts.

`scheduler/drafting.py` decides how many drafts each row gets.
"""
