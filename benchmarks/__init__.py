"""The race against llama.cpp that `make bench` runs. Not part of the installed package."""
