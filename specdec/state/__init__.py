"""Requests, and the device tables that hold them while they run."""
