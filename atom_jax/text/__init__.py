"""Text to tokens and back: prompts, chat templates, detokenising and stop strings."""
