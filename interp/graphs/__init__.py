"""The tools that need a graph: walks, depth, witnesses, probes and the scaling laws."""
