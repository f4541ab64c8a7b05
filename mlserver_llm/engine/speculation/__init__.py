"""Speculative decoding: guess a reply's next tokens, and check them all in one step."""
