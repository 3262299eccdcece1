"""vLLM's and ATOM's spellings, so that their programs run with only the import line changed.

`keywords.py` has their options, `modules.py` their import paths, and `names.py` the small classes
and functions that only those programs need. The engine works without any of them.
"""
