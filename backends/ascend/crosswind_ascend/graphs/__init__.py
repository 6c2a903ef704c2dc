"""Decode steps as NPU graphs, which spare the host from launching each kernel."""
