"""What every other package builds on: settings, names, errors, the mesh and parameters."""
