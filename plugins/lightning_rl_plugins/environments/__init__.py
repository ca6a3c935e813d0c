"""Where tasks come from, and what each needs around its agent."""
