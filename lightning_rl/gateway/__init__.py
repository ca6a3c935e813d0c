"""The proxy that agents call: wire protocols, attribution of calls to episodes, and routing to engines."""
