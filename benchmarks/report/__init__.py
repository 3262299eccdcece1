"""Writes the measured figures of README.md and docs/ from the files in benchmarks/results.

`pages` finds the marked regions of a page, and `tables` names the function that fills each.
"""
