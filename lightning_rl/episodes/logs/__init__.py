"""Reads calls and scores that were logged elsewhere, and stores them as episodes."""
