"""Two checkouts' engines, timed step by step in turns."""
