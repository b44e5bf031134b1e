"""Running ops on DTensors. An op says how a call can be cut, and this package moves the shards."""
