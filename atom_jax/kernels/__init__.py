"""One op a folder: an XLA reference that defines it, and faster backends."""
