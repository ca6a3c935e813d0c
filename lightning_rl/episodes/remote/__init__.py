"""What runs on other machines: a worker, and what places workers on Ray."""
