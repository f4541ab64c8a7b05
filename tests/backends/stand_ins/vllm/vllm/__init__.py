"""As release 0.11.2."""

__version__ = "0.11.2"
