"""The process that turns samples into new weights. It knows nothing of HTTP, frameworks or credit methods."""
