"""Schedules: which task a group runs, and for how long."""
