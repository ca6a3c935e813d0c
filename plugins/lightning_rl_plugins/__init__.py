"""The built-in methods, one file each. The core finds them by entry point, as it finds anyone else's."""
