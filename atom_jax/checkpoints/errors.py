"""The error that loading raises about a model's files."""


class CheckpointError(OSError):
    """A model's files are missing, out of reach or damaged."""
