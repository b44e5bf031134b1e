"""Who serves a call: providers, priority lists, their file, plugins and selection."""
