"""Where an episode's processes run: on the machine as it is, in bubblewrap, or in a container."""
