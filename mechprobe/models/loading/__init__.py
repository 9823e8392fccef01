"""From a hub id, a folder, a loaded model or bare weights to a `Model`."""
