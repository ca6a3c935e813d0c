"""The pages that show what a run did, and their queries."""
