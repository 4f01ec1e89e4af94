"""An emulated fleet and its host scheduler: the default backend, and the simulator's."""
