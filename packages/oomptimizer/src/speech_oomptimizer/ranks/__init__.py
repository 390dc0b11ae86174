"""Probing on several ranks, each in a process that can be stopped."""
