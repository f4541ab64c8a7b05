"""The module name of Seldon's Local runtime, so that its settings files load unchanged."""
