"""Execution of work on hardware: row blocks, batch tiles, sharding and XLA compilation."""
