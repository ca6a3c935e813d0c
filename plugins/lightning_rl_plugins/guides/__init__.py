"""Sources of guidance: where a success comes from when the policy has none."""
