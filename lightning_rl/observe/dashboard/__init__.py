"""The pages that show what a run did, and their queries."""

PAGES = "lightning_rl.observe.dashboard.site:Site"
"""Given a list of run directories, it has their `routes()`. A command hands this name down to the gateway."""
