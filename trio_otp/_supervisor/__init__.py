"""Supervisors: the restart policy, the processes that apply it, and their refs."""
