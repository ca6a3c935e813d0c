"""What people look at: status, diagnosis, exports and the dashboard."""
