"""Running ops on DTensors. An op says how a call can be sharded, and this package moves the shards."""
